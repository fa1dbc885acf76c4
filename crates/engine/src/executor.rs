//! A loaded model, and the one kind of step that it takes.

use std::mem::replace;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outcore_cpu::Helper;
use outcore_ops::layout::PAGE;
use outcore_ops::{Inputs, Misses, Page, Path, Place, Run};
use outcore_system as system;

use crate::context::store::{self, Store};
use crate::context::{Context, Identity, Tables};
use crate::elastic::Elastic;
use crate::gate::Gate;
use crate::loader::Reader;
use crate::planning::Terms;
use crate::statistics::Counters;
use crate::tiers::Tiers;
use crate::{Bytes, Error, Model, Notice, Plan, Progress, Setup, Tier, Usage, workers};

/// The tokens whose inputs one thread fills at a time. Fewer are not worth starting a thread for.
const TOKENS_A_TASK: usize = 64;

/// One sequence's part of a step.
pub(crate) struct Feed<'a> {
    pub ids: &'a [u32],
    /// The position of the first id.
    pub start: usize,
    /// How many of the last ids give logits.
    pub outputs: usize,
    /// It has reserved the pages for the ids.
    pub pages: &'a mut Tables,
    /// An index into [`crate::Options::adapters`].
    pub adapter: Option<usize>,
    /// How many of the last ids are drafts. See [`Run::tentative`].
    pub tentative: usize,
    /// The graph's input, if that does not follow from the ids.
    pub inputs: Option<&'a [f32]>,
}

impl<'a> Feed<'a> {
    pub fn new(ids: &'a [u32], start: usize, outputs: usize, pages: &'a mut Tables, adapter: Option<usize>) -> Self {
        Self { ids, start, outputs, pages, adapter, tentative: 0, inputs: None }
    }
}

pub(crate) struct Executor {
    pub setup: Setup,
    /// `None` after a new layout or a step has failed, since slabs may then lack what they should hold.
    /// [`Self::change_layout`] fills them again.
    pub tiers: Option<Tiers>,
    pub context: Context,
    elastic: Elastic,
    /// The plan that is due.
    pub next_plan: Option<(Terms, Plan)>,
    /// Before the last change of layout.
    pub peak_vram: Bytes,
    pub threads: usize,
    pub asleep: bool,
    pub counters: Counters,
    pub gate: Option<Arc<Gate>>,
}

impl Executor {
    pub fn load(setup: Setup, progress: Progress) -> Result<Self, Error> {
        let mut executor = Self::load_cold(setup, progress)?;
        executor.warm_up().map(|()| executor)
    }

    pub fn load_cold(mut setup: Setup, progress: Progress) -> Result<Self, Error> {
        let started = Instant::now();
        setup.allocate(None, false)?;
        let (context, spilled) =
            (Context::new(&setup.plan, &setup.options, setup.model.graph.page_bytes), setup.plan.bytes.disk);
        setup.notices.extend((spilled > Bytes::ZERO).then_some(Notice::ContextSpills(spilled)));
        let (tiers, threads) = (Some(load_weights(&mut setup, None, progress)?), setup.options.threads());
        let (elastic, peak_vram) = (Elastic::new(started.elapsed()), Bytes::ZERO);
        let (next_plan, asleep, counters, gate) = Default::default();
        Ok(Self { setup, tiers, context, elastic, next_plan, peak_vram, threads, asleep, counters, gate })
    }

    /// A GPU compiles kernels on first use, which would stall the first answer halfway.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        if self.setup.processor.description().is_some() {
            let mut pages = Tables::default();
            pages.restart(&mut self.context.pool, self.setup.model.graph.state, 1)?;
            self.step(&mut [Feed::new(&[0], 0, 1, &mut pages, None)])?;
            pages.release(&mut self.context.pool);
            self.counters = Counters::default();
        }
        Ok(())
    }

    /// Starts keeping pages on disk, if there is a budget for that. A drafter names its `target`.
    pub fn open_store(&mut self, identity: &Identity, target: Option<&Model>) {
        let Setup { options, raw, plan, notices, .. } = &mut self.setup;
        let Some(folder) = options.cache_dir.as_ref().filter(|_| plan.budgets.disk > Bytes::ZERO) else { return };
        let path =
            |model: &Model| model.file.folder().or(model.file.paths().next()).expect("a model has a file").to_owned();
        let target = path(target.unwrap_or(raw));
        match Store::open(folder, plan.budgets.disk, identity, &path(raw), &target, self.context.page_bytes) {
            Ok(store) => self.context.store = Some(store),
            Err(cause) => notices.push(Notice::ContextNotKept { folder: folder.clone(), cause: cause.to_string() }),
        }
    }

    /// See [`Context::flush`].
    pub fn flush(&mut self, patience: Option<Duration>) {
        self.context.flush(self.setup.processor.backend(), patience);
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        [self.setup.take_notices(), self.context.take_notices()].concat()
    }

    /// How many pages can be filled between two steps, and are sure to have room in memory.
    pub fn pages_at_once(&self) -> usize {
        (self.setup.plan.ubatch / PAGE).max(1)
    }

    /// Changes the layout, if that is due or if the next step's pages could lack room. It may change the plan's chunk
    /// size, so it comes before a step is shared out, or pages are filled.
    pub fn change_layout(&mut self) -> Result<(), Error> {
        self.wake(None)?;
        if let Some(next) = self.next_plan.take().filter(|(_, it)| self.context.pool.can_refit(it.layout.room)) {
            // A faster layout is no reason to fail requests that the old one can finish.
            self.change_to(next).ok();
        }
        if self.tiers.is_none() {
            self.lay_out()?;
        }
        while let Some(room) = self.context.pool.outgrown(self.setup.plan.layout.step_pages) {
            let terms = Terms { backed: 2 * room.max(self.setup.terms.backed / 2 + 1), ..self.setup.terms };
            let plan = self.setup.plan_on(terms)?;
            self.change_to((terms, plan))?;
        }
        Ok(())
    }

    /// After a failure the plan is the old one, whose weights have yet to be laid out again.
    pub fn change_to(&mut self, (terms, plan): (Terms, Plan)) -> Result<(), Error> {
        self.peak_vram = self.peak_bytes().vram;
        let before = (replace(&mut self.setup.terms, terms), replace(&mut self.setup.plan, plan));
        self.lay_out().inspect_err(|_| (self.setup.terms, self.setup.plan) = before)
    }

    pub fn lay_out(&mut self) -> Result<(), Error> {
        self.count_experts();
        self.setup.processor.backend().start_moves(&[])?;
        let (started, scores) = (Instant::now(), self.tiers.take().and_then(|tiers| tiers.scores()));
        let kept = self.setup.allocate(Some(&mut self.context), scores.is_some())?;
        self.tiers = Some(load_weights(&mut self.setup, scores.filter(|_| kept), &mut |_, _| Continue(()))?);
        self.elastic = Elastic::new(started.elapsed());
        Ok(())
    }

    /// Runs a ragged batch, and returns what [`outcore_ops::Backend::step`] does. A failure may leave the feeds' states
    /// half written.
    pub fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error> {
        if self.setup.options.lose_device_after.is_some_and(|steps| self.counters.steps >= steps) {
            return Err(outcore_ops::Error::DeviceLost.into());
        }
        self.prepare_pages(feeds)?;
        let (count, pages) = (feeds.iter().map(|feed| feed.ids.len()).sum::<usize>(), self.context.pool.end_step());
        self.counters.steps += 1;
        self.counters.tokens += count as u64;
        if feeds.iter().all(|feed| feed.outputs == feed.ids.len() || feed.tentative > 0) {
            let history = pages.saturating_sub(feeds[0].pages.state.pages().len());
            self.next_plan = self.elastic.observe(&mut self.setup, count, [history, self.context.pool.held()]);
        }
        self.compute(feeds, None)
    }

    /// Makes the pages that the feeds write to their own.
    pub fn prepare_pages(&mut self, feeds: &mut [Feed]) -> Result<(), Error> {
        let state = self.setup.model.graph.state;
        let writes = feeds.iter_mut().map(|Feed { ids, start, pages, .. }| {
            let (positions, Tables { history, state: own, .. }) = (*start..*start + ids.len(), &mut **pages);
            ((history, positions.clone()), (own, state.written(positions)))
        });
        let (mut writes, mut states): (Vec<_>, Vec<_>) = writes.unzip();
        self.context.prepare(self.setup.processor.backend(), &mut writes, &mut states)?;
        if self.context.pool.demoted() {
            self.setup.note_refusal(Tier::Vram);
        }
        Ok(())
    }

    /// The rest of a step. The pages may be those of a `foreign` context, whose slabs the back end has borrowed.
    pub fn compute(&mut self, feeds: &[Feed], foreign: Option<&mut Context>) -> Result<&[f32], Error> {
        let mut tiers = self.tiers.take().expect("the weights are laid out");
        let context = foreign.unwrap_or(&mut self.context);
        let (model, backend) = (&self.setup.model, self.setup.processor.backend());
        let (width, rotation_width) = (model.graph.input_width(), model.graph.rotation_width());
        let tokens: Vec<_> =
            feeds.iter().flat_map(|feed| (0..feed.ids.len()).map(move |index| (feed, index))).collect();
        tiers.prepare(backend, tokens.len())?;
        let inputs = backend.inputs(tokens.len());
        let embeddings = inputs.embeddings.chunks_mut(TOKENS_A_TASK * width);
        let rotations = inputs.rotations.chunks_mut(TOKENS_A_TASK * rotation_width);
        let rows = embeddings.zip(rotations).map(|(embeddings, rotations)| Inputs { embeddings, rotations });
        let tasks = tokens.chunks(TOKENS_A_TASK).zip(rows);
        let fill = |_: &mut (), (tokens, inputs): (&[(&Feed, usize)], Inputs)| {
            let rows = inputs.embeddings.chunks_mut(width).zip(inputs.rotations.chunks_mut(rotation_width));
            for (&(feed, index), (values, rotations)) in tokens.iter().zip(rows) {
                match feed.inputs {
                    Some(given) => values.copy_from_slice(&given[index * width..][..width]),
                    None => model.input(feed.ids[index], feed.adapter, values)?,
                }
                model.graph.rotations(feed.start + index, rotations);
            }
            Ok::<_, Error>(())
        };
        workers::share(&mut vec![(); self.threads.min(tasks.len())], tasks, fill, &mut || Ok(()))?;

        let pool = &context.pool;
        let tables = |Feed { pages, .. }: &Feed| {
            let state = pages.state.pages().iter().map(|&id| pool.page(id).place().expect("a state is in memory"));
            (pages.history.pages().iter().map(|&id| pool.page(id)).collect(), state.collect())
        };
        let tables: Vec<(Vec<Page>, Vec<Place>)> = feeds.iter().map(tables).collect();
        let runs: Vec<Run> = (feeds.iter().zip(&tables))
            .map(|(feed, (pages, state))| Run {
                start: feed.start,
                tokens: feed.ids.len(),
                outputs: feed.outputs,
                tentative: feed.tentative,
                pages,
                state,
            })
            .collect();
        let results =
            context.saving_beside(backend, |backend, spill| tiers.step(backend, &runs, spill, self.gate.as_deref()))?;
        self.tiers = Some(tiers);
        Ok(results)
    }

    pub fn peak_bytes(&self) -> Usage {
        let held = |tier| self.setup.plan.layout.arena.slab_bytes(tier) + self.context.pool.slab_bytes(tier);
        Usage {
            vram: (held(Tier::Vram) + self.setup.terms.drafter[Tier::Vram as usize]).max(self.peak_vram),
            ram: system::peak_resident().unwrap_or(self.setup.plan.bytes.ram),
            disk: self.disk_bytes(),
        }
    }

    pub fn disk_bytes(&self) -> Bytes {
        let cached = self.setup.options.cache_dir.as_deref().filter(|_| self.context.store.is_some());
        self.context.spill.bytes() + cached.map_or(Bytes::ZERO, store::bytes)
    }
}

/// Fills the plan's slabs. With `scores`, the experts are in their homes already.
fn load_weights(setup: &mut Setup, scores: Option<Vec<f32>>, progress: Progress) -> Result<Tiers, Error> {
    let (layout, threads, on_disk) = (setup.plan.layout.clone(), setup.options.threads(), setup.plan.on_disk);
    // RAM that cannot be pinned can still cache the files.
    let beyond_ram = on_disk > Bytes::ZERO && !setup.terms.ram_withheld;
    if beyond_ram {
        setup.notices.push(Notice::OnDisk(on_disk));
    } else if on_disk > Bytes::ZERO {
        setup.note_refusal(Tier::Ram);
    }
    let (reader, writer) = (Reader::new(&setup.model, threads, beyond_ram)?, setup.processor.backend().writer());
    reader.load(&*writer, &layout, scores.is_none(), progress)?;

    let placement = &layout.decode.placement;
    let shares = placement.misses == Misses::Cpu
        || placement.matrices.iter().flatten().any(|run| run.path == Path::Cpu)
        || layout.decode.limits.far.helped > 0;
    let mut helper = shares.then(|| Helper::new(setup.options.isa(), setup.threads)).transpose()?;
    if let Some(helper) = &mut helper {
        for bias in setup.model.graph.expert_biases() {
            helper.add_bias(bias, setup.model.vector(bias)?);
        }
    }
    let mut tiers = Tiers::new(layout, reader, writer, helper, setup.terms.rates);
    scores.map_or(Ok(()), |scores| tiers.inherit(setup.processor.backend(), &scores))?;
    Ok(tiers)
}
