//! Times prefill and decode on given ids, with no sampling, cache or look-ahead.

use std::time::Instant;

use half::f16;
use outcore_memory::{Demand, PageTable, Uses};
use outcore_ops::Heads;
use outcore_ops::Random;
use outcore_ops::layout::PAGE;

use crate::context::Tables;
use crate::error::{unless_interrupted, within};
use crate::executor::{Executor, Feed};
use crate::logits::{Digest, best};
use crate::sequences::scheduler;
use crate::{Error, KernelTime, Model, Notice, Options, Progress, Setup, Traffic, Usage, workers};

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
    /// Positions of seeded history before the prompt.
    pub depth: usize,
    /// The ids in a step, each of which gives logits.
    pub step_tokens: usize,
    /// Gives all sequences one history and one prompt, which is computed once.
    pub shared: bool,
    /// Whether they then read its pages together, or each for itself.
    pub shared_reads: bool,
    /// Sequences start at even distances in these ids, and go round at their end. Default: seeded ids.
    pub tokens: Option<Vec<u32>>,
    /// Times each kernel, which slows the steps.
    pub profile: bool,
    /// For tests, which turn it off: untimed chunks first, so that the prompt's time is not that of compiling kernels.
    #[doc(hidden)]
    pub rehearse: bool,
}

impl Default for Bench {
    fn default() -> Self {
        let (shared, shared_reads, profile, rehearse) = (false, true, false, true);
        Self {
            pp: 512,
            warm: 4,
            tg: 128,
            depth: 0,
            step_tokens: 1,
            shared,
            shared_reads,
            tokens: None,
            profile,
            rehearse,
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
        let (needed, context) = (self.positions(), options.context.unwrap_or(self.positions()));
        if context < needed {
            return Err(Error::option(
                "--ctx-size",
                context,
                format!("at least the {needed} that this benchmark fills"),
            ));
        }
        let [common, each] = self.pages();
        let state = model.with_kv_types(options.kv_types())?.graph.state.pages(needed);
        let used = common + options.parallel * (each + state);
        let (pages, expected_tokens) = (Some(used).filter(|_| self.shared), (used - state) * PAGE);
        let options = Options { context: Some(context), pages, expected_tokens, ..options.clone() };
        Setup::with_outputs(model, &options, options.parallel * self.step_tokens)
    }

    /// Measures the device, loads the model and runs. The setup must come from [`Self::setup`]. `progress` follows the
    /// load, and after it is called between steps, so that it can stop them.
    pub fn run(&self, mut setup: Setup, progress: Progress) -> Result<BenchReport, Error> {
        setup.prepare(progress)?;
        let rates = setup.tune()?;
        let (rates, sequences) = (setup.with_disk(rates)?, setup.options.parallel);
        let mut lanes: Vec<Lane> = (0..sequences).map(|lane| self.lane(lane, &setup)).collect();
        let mut total = 0;
        let layout = &mut setup.plan.layout;
        for phase in layout.prefill.iter_mut().chain([&mut layout.decode]) {
            phase.placement.shares_reads = self.shared_reads;
        }
        let executor = Executor::load(setup, &mut |done, all| {
            total = all;
            progress(done, all)
        })?;
        let mut track = Track { executor, between: &mut || unless_interrupted(progress(total, total)) };

        let ([common, each], prompts) = (self.pages(), if self.shared { 1 } else { sequences });
        let state = track.executor.setup.model.graph.state;
        for tokens in [SMALL_CHUNK, track.executor.setup.plan.ubatch].into_iter().filter(|_| self.rehearse) {
            lanes[0].pages.restart(&mut track.executor.context.pool, state, self.positions())?;
            track.feed(&mut lanes[..1], tokens.min(self.pp), 1)?;
            (lanes[0].fed, lanes[0].digest) = Default::default();
        }
        for (seed, lane) in (0..).zip(&mut lanes[..prompts]) {
            lane.pages.restart(&mut track.executor.context.pool, state, self.positions())?;
            track.invent_history(lane, self.depth, seed)?;
        }

        let (prefill_tok_s, prefill_kernels) = track.time(&mut lanes[..prompts], 1, self.pp, 1, self.profile)?;
        let Lane { fed, depth, digest, ref pages, .. } = lanes[0];
        let [history, own] = [&pages.history, &pages.state].map(|table| table.pages().to_vec());
        for lane in lanes.iter_mut().filter(|_| self.shared) {
            track.executor.context.pool.assign_all([
                (&mut lane.pages.history, PageTable::wanted(history.clone(), common, each)),
                (&mut lane.pages.state, PageTable::wanted(own.clone(), 0, state.pages(self.positions()))),
            ])?;
            (lane.fed, lane.depth, lane.digest) = (fed, depth, digest);
        }
        track.time(&mut lanes, self.warm, self.step_tokens, self.step_tokens, false)?;
        track.take_uses();
        let (decode_tok_s, decode_kernels) =
            track.time(&mut lanes, self.tg, self.step_tokens, self.step_tokens, self.profile)?;

        let steps = self.tg as f64;
        let each = |Uses { vram, ram, disk }| Uses { vram: vram / steps, ram: ram / steps, disk: disk / steps };
        let (uses, setup) = (track.take_uses().filter(|_| self.tg > 0).map(each), &track.executor.setup);
        let together = common * PAGE;
        let history = together + sequences * (self.positions() - together - self.tg * self.step_tokens / 2);
        let estimate = setup.plan.estimate(&setup.model.graph, rates, sequences * self.step_tokens, history, uses);

        // Each sequence has its own digest, so that the way they are packed into steps changes nothing.
        let (first, others) = lanes.split_first_mut().expect("there is a sequence");
        others.iter().for_each(|lane| first.digest.include(&lane.digest));
        Ok(BenchReport {
            device: track.executor.setup.device(),
            prefill_tok_s,
            decode_tok_s,
            limit_tok_s: estimate.limit_tok_s,
            expert_hit_rate: estimate.expert_hit_rate,
            bytes_per_token: estimate.traffic,
            logits_digest: first.digest.text(),
            peak_bytes: track.executor.peak_bytes(),
            prefill_kernels,
            decode_kernels,
            notices: track.executor.setup.take_notices(),
        })
    }

    fn positions(&self) -> usize {
        self.depth + self.pp + (self.warm + self.tg) * self.step_tokens
    }

    /// The pages that all sequences share, and those that each has of its own.
    fn pages(&self) -> [usize; 2] {
        let common = if self.shared { (self.depth + self.pp) / PAGE } else { 0 };
        [common, self.positions().div_ceil(PAGE) - common]
    }

    fn lane(&self, lane: usize, setup: &Setup) -> Lane {
        let id = |index: usize| {
            let lane = if self.shared && index < self.pp { 0 } else { lane };
            match &self.tokens {
                Some(ids) => ids[(lane * ids.len() / setup.options.parallel + index) % ids.len()],
                None => Random((lane << 32 | index) as u64).below(setup.model.vocabulary()) as u32,
            }
        };
        Lane { ids: (0..self.positions() - self.depth).map(id).collect(), ..Lane::default() }
    }
}

/// One sequence of the benchmark.
#[derive(Default)]
struct Lane {
    ids: Vec<u32>,
    fed: usize,
    /// The position of the first id.
    depth: usize,
    pages: Tables,
    digest: Digest,
}

struct Track<'a> {
    executor: Executor,
    between: &'a mut dyn FnMut() -> Result<(), Error>,
}

impl Track<'_> {
    fn take_uses(&mut self) -> Option<Uses> {
        self.executor.tiers.as_mut()?.take_uses()
    }

    /// Fills the first `positions` with seeded keys and values. Each page has the heads of one, from another start.
    /// The state is zeros.
    fn invent_history(&mut self, lane: &mut Lane, positions: usize, seed: u64) -> Result<(), Error> {
        const VALUES: usize = 1 << 16;
        let (at_once, mut random) = (self.executor.pages_at_once(), Random(seed));
        let Executor { setup, context, .. } = &mut self.executor;
        let values: Vec<f16> = (0..VALUES + Heads::MAX_SIZE).map(|_| f16::from_f32(random.signed())).collect();
        let mut model = vec![0; context.page_bytes];
        setup.model.graph.fill_page(&mut model, None, 0, |size| &values[random.below(VALUES)..][..size]);
        let head = setup.model.graph.full_attentions().next().map_or(1, |layer| layer.format().bytes());
        let invent = |index: usize, page: &mut [u8]| {
            let (start, end) = model.split_at(Random(seed << 32 | index as u64).below(model.len() / head) * head);
            page[..end.len()].copy_from_slice(end);
            page[end.len()..].copy_from_slice(start);
            true
        };
        let zero = |_, page: &mut [u8]| {
            page.fill(0);
            true
        };
        context.import(
            setup.processor.backend(),
            &mut lane.pages.state,
            0..setup.model.graph.state.pages(positions),
            zero,
        )?;
        for first in (0..positions.div_ceil(PAGE)).step_by(at_once) {
            (self.between)()?;
            let pages = first..positions.div_ceil(PAGE).min(first + at_once);
            context.import(setup.processor.backend(), &mut lane.pages.history, pages, invent)?;
        }
        lane.depth = positions;
        Ok(())
    }

    /// Feeds `rounds` times, and returns the tokens a second and, if asked, the kernels' times.
    fn time(
        &mut self,
        lanes: &mut [Lane],
        rounds: usize,
        tokens: usize,
        outputs: usize,
        profile: bool,
    ) -> Result<(Option<f64>, Vec<KernelTime>), Error> {
        let kernels =
            |track: &mut Self| if profile { track.executor.setup.processor.backend().profile() } else { vec![] };
        kernels(self);
        let (started, total) = (Instant::now(), rounds * tokens * lanes.len());
        (0..rounds).try_for_each(|_| self.feed(lanes, tokens, outputs))?;
        Ok(((total > 0).then(|| total as f64 / started.elapsed().as_secs_f64()), kernels(self)))
    }

    /// Gives each lane its next `tokens` ids, in as few steps as will do, and reads the logits of the last `outputs`.
    fn feed(&mut self, lanes: &mut [Lane], tokens: usize, outputs: usize) -> Result<(), Error> {
        let (ubatch, vocabulary) = (self.executor.setup.plan.ubatch, self.executor.setup.model.vocabulary());
        let (mut pending, adapter) = (vec![tokens; lanes.len()], self.executor.setup.options.first_adapter());
        while pending.iter().any(|&tokens| tokens > 0) {
            (self.between)()?;
            let shares = scheduler::pack(&pending, ubatch);
            pending.iter_mut().zip(&shares).for_each(|(pending, share)| *pending -= share);
            let wanted = |lane: usize| outputs.saturating_sub(pending[lane]).min(shares[lane]);
            let feeds =
                lanes.iter_mut().enumerate().filter(|&(index, _)| shares[index] > 0).map(|(index, lane)| Feed {
                    ids: &lane.ids[lane.fed..][..shares[index]],
                    start: lane.depth + lane.fed,
                    outputs: wanted(index),
                    pages: &mut lane.pages,
                    adapter,
                    tentative: 0,
                    inputs: None,
                });
            let threads = self.executor.threads;
            let mut rows = self.executor.step(&mut feeds.collect::<Vec<_>>())?.chunks(vocabulary);
            let tasks = lanes.iter_mut().enumerate().map(|(index, lane)| {
                lane.fed += shares[index];
                (lane, rows.by_ref().take(wanted(index)).collect::<Vec<_>>())
            });
            workers::each(threads, tasks.collect(), |(lane, rows)| {
                rows.into_iter().try_for_each(|logits| {
                    lane.digest.add(logits);
                    best(logits, 1).map(drop).ok_or(Error::NotFinite { position: lane.depth + lane.fed })
                })
            })?;
        }
        Ok(())
    }
}
