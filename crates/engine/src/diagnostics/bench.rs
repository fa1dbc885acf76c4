//! Times prefill and decode on given ids, with no sampling, cache or look-ahead.

use std::time::Instant;

use half::f16;
use outcore_memory::{Demand, ExpertUses, PageTable, Traffic, Usage};
use outcore_ops::layout::PAGE;
use outcore_ops::{Heads, KernelTime, Random};

use crate::error::{Error, unless_interrupted, within};
use crate::generate::logits::{Digest, best, threads_for};
use crate::kv::PageTables;
use crate::model::Model;
use crate::notice::Notice;
use crate::options::Options;
use crate::progress::Progress;
use crate::runner::{ModelRunner, SequenceInput};
use crate::scheduler;
use crate::setup::Setup;

/// An untimed chunk of this size comes first, and then one of the full size, so that kernels are compiled.
const SMALL_CHUNK: usize = 64;

/// What each of [`Options::parallel`] sequences does.
#[derive(Clone, Debug)]
pub struct Bench {
    /// Timed prompt tokens.
    pub pp: usize,
    /// Untimed steps after the prompt.
    pub warm: usize,
    /// Timed steps.
    pub tg: usize,
    /// Positions of seeded KV before the prompt.
    pub depth: usize,
    /// The ids in a step, each of which gives logits.
    pub step_tokens: usize,
    /// Gives all sequences one KV and one prompt, which is computed once.
    pub shared: bool,
    /// Whether they then read its pages together, or each for itself.
    pub shared_reads: bool,
    /// Sequences start at even distances in these ids, and go round at their end. Default: seeded ids.
    pub tokens: Option<Vec<u32>>,
    /// Times each kernel, which slows the steps.
    pub profile: bool,
}

impl Default for Bench {
    fn default() -> Self {
        Self {
            pp: 512,
            warm: 4,
            tg: 128,
            depth: 0,
            step_tokens: 1,
            shared: false,
            shared_reads: true,
            tokens: None,
            profile: false,
        }
    }
}

/// Rates are over all sequences together.
#[derive(Clone, Debug)]
pub struct BenchReport {
    pub device: String,
    pub prefill_tok_s: Option<f64>,
    pub decode_tok_s: Option<f64>,
    /// The decode rate if only `bytes_per_token` took time, at the rates measured before the load.
    pub limit_tok_s: f64,
    /// This and `bytes_per_token` follow from the placement and from the routing of the timed steps.
    pub expert_hit_rate: Option<f64>,
    pub bytes_per_token: Traffic,
    /// The share of the experts from disk that a guess had asked for before their layers chose them.
    pub read_ahead_rate: Option<f64>,
    /// Of the logits of the last prompt position and of every step.
    pub logits_digest: String,
    pub peak_bytes: Usage,
    pub prefill_kernels: Vec<KernelTime>,
    pub decode_kernels: Vec<KernelTime>,
    pub notices: Vec<Notice>,
}

impl Bench {
    /// Checks the benchmark, and plans for it. The context defaults to what it needs.
    pub fn setup(&self, model: &Model, options: &Options) -> Result<Setup, Error> {
        options.check()?;
        for (name, count) in [("--pp", self.pp), ("--warm", self.warm), ("--tg", self.tg), ("--depth", self.depth)] {
            within(name, count, 0..=Demand::MAX_CONTEXT)?;
        }
        within("--step-tokens", self.step_tokens, 1..=Options::MAX_UBATCH / options.parallel)?;
        if self.pp + self.tg == 0 {
            return Err(Error::option("--pp", "0 when --tg is", "1 or more, so that there is something to time"));
        }
        if let Some(ids) = &self.tokens {
            model.check_prompt(ids, usize::MAX)?;
        }
        let needed = self.positions();
        let context = options.context.unwrap_or(needed);
        if context < needed {
            return Err(Error::option(
                "--ctx-size",
                context,
                format!("at least the {needed} that this benchmark fills"),
            ));
        }
        let PageSplit { common, each } = self.pages();
        let state = model.with_kv_types(options.kv_types())?.graph.state.pages(needed);
        let used = common + options.parallel * (each + state);
        let pages = Some(used).filter(|_| self.shared);
        let options =
            Options { context: Some(context), pages, expected_tokens: (used - state) * PAGE, ..options.clone() };
        Setup::make(None, model, &options, Some(options.parallel * self.step_tokens))
    }

    /// Measures the device, loads the model and runs. The setup must come from [`Self::setup`]. `progress` follows the
    /// load, and after it is called between steps, so that it can stop them.
    pub fn run(&self, mut setup: Setup, progress: Progress) -> Result<BenchReport, Error> {
        setup.settle_kernels(progress)?;
        let rates = setup.tune()?;
        let rehearses = !setup.rig.skip_rehearsal;
        setup.runner.set_shared_reads(self.shared_reads);
        let mut total = 0;
        let runner = setup.load_runner(&mut |done, all| {
            total = all;
            progress(done, all)
        })?;
        let mut sequences: Vec<BenchSequence> =
            (0..runner.options.parallel).map(|it| self.sequence(it, &runner)).collect();
        let state = runner.model.graph.state;
        let mut session = Session { runner, between: &mut || unless_interrupted(progress(total, total)) };

        let prompts = if self.shared { 1 } else { sequences.len() };
        for tokens in [SMALL_CHUNK, session.runner.plan().ubatch].into_iter().filter(|_| rehearses) {
            sequences[0].pages.restart(&mut session.runner.kv.pool, state, self.positions())?;
            session.feed(&mut sequences[..1], Round { tokens: tokens.min(self.pp), outputs: 1 })?;
            sequences[0].fed = 0;
            sequences[0].digest = Digest::default();
        }
        for (seed, sequence) in (0..).zip(&mut sequences[..prompts]) {
            sequence.pages.restart(&mut session.runner.kv.pool, state, self.positions())?;
            session.invent_kv(sequence, self.depth, seed)?;
        }

        let prefill =
            session.time(&mut sequences[..prompts], 1, Round { tokens: self.pp, outputs: 1 }, self.profile)?;
        if self.shared {
            self.share_first(&mut sequences, &mut session.runner)?;
        }
        let step = Round { tokens: self.step_tokens, outputs: self.step_tokens };
        session.time(&mut sequences, self.warm, step, false)?;
        session.runner.take_expert_uses();
        let decode = session.time(&mut sequences, self.tg, step, self.profile)?;

        let mut runner = session.runner;
        let steps = self.tg as f64;
        let of_a_step = |ExpertUses { vram, ram, disk, read_ahead }| ExpertUses {
            vram: vram / steps,
            ram: ram / steps,
            disk: disk / steps,
            read_ahead: read_ahead / steps,
        };
        let uses = runner.take_expert_uses().filter(|_| self.tg > 0).map(of_a_step);
        let together = self.pages().common * PAGE;
        let positions = together + sequences.len() * (self.positions() - together - self.tg * self.step_tokens / 2);
        let estimate = runner.estimate(rates, sequences.len() * self.step_tokens, positions, uses);

        // Each sequence has its own digest, so that the way they are packed into steps changes nothing.
        let (first, others) = sequences.split_first_mut().expect("there is a sequence");
        others.iter().for_each(|other| first.digest.include(&other.digest));
        Ok(BenchReport {
            device: runner.device_name(),
            prefill_tok_s: prefill.tok_s,
            decode_tok_s: decode.tok_s,
            limit_tok_s: estimate.limit_tok_s,
            expert_hit_rate: estimate.expert_hit_rate,
            bytes_per_token: estimate.traffic,
            read_ahead_rate: uses.filter(|uses| uses.disk > 0.0).map(|uses| uses.read_ahead / uses.disk),
            logits_digest: first.digest.text(),
            peak_bytes: runner.peak_bytes(),
            prefill_kernels: prefill.kernels,
            decode_kernels: decode.kernels,
            notices: runner.take_notices(),
        })
    }

    /// Has all sequences go on from where the first is, on its pages.
    fn share_first(&self, sequences: &mut [BenchSequence], runner: &mut ModelRunner) -> Result<(), Error> {
        let PageSplit { common, each } = self.pages();
        let state_pages = runner.model.graph.state.pages(self.positions());
        let BenchSequence { fed, depth, digest, ref pages, .. } = sequences[0];
        let [kv, state] = [&pages.kv, &pages.state].map(|table| table.pages().to_vec());
        for sequence in sequences {
            runner.kv.pool.assign_all([
                (&mut sequence.pages.kv, PageTable::wanted(kv.clone(), common, each)),
                (&mut sequence.pages.state, PageTable::wanted(state.clone(), 0, state_pages)),
            ])?;
            sequence.fed = fed;
            sequence.depth = depth;
            sequence.digest = digest;
        }
        Ok(())
    }

    fn positions(&self) -> usize {
        self.depth + self.pp + (self.warm + self.tg) * self.step_tokens
    }

    fn pages(&self) -> PageSplit {
        let common = if self.shared { (self.depth + self.pp) / PAGE } else { 0 };
        PageSplit { common, each: self.positions().div_ceil(PAGE) - common }
    }

    fn sequence(&self, number: usize, runner: &ModelRunner) -> BenchSequence {
        let id = |index: usize| {
            let number = if self.shared && index < self.pp { 0 } else { number };
            match &self.tokens {
                Some(ids) => ids[(number * ids.len() / runner.options.parallel + index) % ids.len()],
                None => Random((number << 32 | index) as u64).below(runner.model.vocabulary()) as u32,
            }
        };
        BenchSequence { ids: (0..self.positions() - self.depth).map(id).collect(), ..BenchSequence::default() }
    }
}

/// The pages that all sequences share, and those that each has of its own.
struct PageSplit {
    common: usize,
    each: usize,
}

/// The next ids of each sequence, and how many of the last give logits.
#[derive(Clone, Copy)]
struct Round {
    tokens: usize,
    outputs: usize,
}

struct Timing {
    tok_s: Option<f64>,
    kernels: Vec<KernelTime>,
}

/// One sequence of the benchmark.
#[derive(Default)]
struct BenchSequence {
    ids: Vec<u32>,
    fed: usize,
    /// The position of the first id.
    depth: usize,
    pages: PageTables,
    digest: Digest,
}

struct Session<'a> {
    runner: ModelRunner,
    between: &'a mut dyn FnMut() -> Result<(), Error>,
}

impl Session<'_> {
    /// Fills the first `positions` with seeded keys and values. Each page has the heads of one, from another start.
    /// The state is zeros.
    fn invent_kv(&mut self, sequence: &mut BenchSequence, positions: usize, seed: u64) -> Result<(), Error> {
        const VALUES: usize = 1 << 16;
        let at_once = self.runner.pages_at_once();
        let ModelRunner { model, kv, .. } = &mut self.runner;
        let mut random = Random(seed);
        let values: Vec<f16> = (0..VALUES + Heads::MAX_KEY_SIZE).map(|_| f16::from_f32(random.signed())).collect();
        let mut pattern = vec![0; kv.page_bytes];
        model.graph.fill_page(&mut pattern, None, 0..0, |size| &values[random.below(VALUES)..][..size]);
        let head = model.graph.full_attentions().next().map_or(16, |layer| layer.format().bytes());
        let invent = |index: usize, page: &mut [u8]| {
            let (start, end) = pattern.split_at(Random(seed << 32 | index as u64).below(pattern.len() / head) * head);
            page[..end.len()].copy_from_slice(end);
            page[end.len()..].copy_from_slice(start);
            true
        };
        let zero = |_, page: &mut [u8]| {
            page.fill(0);
            true
        };
        kv.import(&mut sequence.pages.state, 0..model.graph.state.pages(positions), zero)?;
        for first in (0..positions.div_ceil(PAGE)).step_by(at_once) {
            (self.between)()?;
            kv.import(&mut sequence.pages.kv, first..positions.div_ceil(PAGE).min(first + at_once), invent)?;
        }
        sequence.depth = positions;
        Ok(())
    }

    /// Feeds so many `rounds`. It times each kernel too, if it is to `profile`.
    fn time(
        &mut self,
        sequences: &mut [BenchSequence],
        rounds: usize,
        round: Round,
        profile: bool,
    ) -> Result<Timing, Error> {
        let kernels = |session: &mut Self| if profile { session.runner.profile() } else { Vec::new() };
        kernels(self);
        let total = rounds * round.tokens * sequences.len();
        let started = Instant::now();
        (0..rounds).try_for_each(|_| self.feed(sequences, round))?;
        Ok(Timing {
            tok_s: (total > 0).then(|| total as f64 / started.elapsed().as_secs_f64()),
            kernels: kernels(self),
        })
    }

    /// Takes as few steps as will do for a round, and reads its logits.
    fn feed(&mut self, sequences: &mut [BenchSequence], round: Round) -> Result<(), Error> {
        let vocabulary = self.runner.model.vocabulary();
        let adapter = self.runner.options.first_adapter();
        let threads = self.runner.options.threads();
        let io_pool = self.runner.runtime.io_pool().clone();
        let mut pending = vec![round.tokens; sequences.len()];
        while pending.iter().any(|&tokens| tokens > 0) {
            (self.between)()?;
            let shares = scheduler::shortest_first(&pending, self.runner.plan().ubatch);
            pending.iter_mut().zip(&shares).for_each(|(pending, share)| *pending -= share);
            let outputs = |index: usize| round.outputs.saturating_sub(pending[index]).min(shares[index]);
            let inputs = sequences.iter_mut().enumerate().filter(|&(index, _)| shares[index] > 0).map(|(index, it)| {
                SequenceInput::new(
                    &it.ids[..it.fed],
                    &it.ids[it.fed..][..shares[index]],
                    it.depth + it.fed,
                    outputs(index),
                    &mut it.pages,
                    adapter,
                )
            });
            let logits = self.runner.step(&mut inputs.collect::<Vec<_>>())?;
            let threads = threads_for(logits, threads.min(sequences.len()));
            let mut rows = logits.chunks(vocabulary);
            let tasks = sequences.iter_mut().enumerate().map(|(index, sequence)| {
                sequence.fed += shares[index];
                (sequence, rows.by_ref().take(outputs(index)).collect::<Vec<_>>())
            });
            let take_rows = |(sequence, rows): (&mut BenchSequence, Vec<&[f32]>)| {
                rows.into_iter().try_for_each(|logits| {
                    sequence.digest.add(logits);
                    best(logits, 1).map(drop).ok_or(Error::NotFinite { position: sequence.depth + sequence.fed })
                })
            };
            io_pool.share(threads, tasks, take_rows, &mut || Ok(()))?;
        }
        Ok(())
    }
}
