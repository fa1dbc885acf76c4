//! The one kind of step that a runner takes: prefill and decode are the same ragged batch.

use std::panic::resume_unwind;
use std::thread;

use outcore_memory::{KvWrite, StateWrite};
use outcore_ops::layout::PAGE;
use outcore_ops::{KernelTime, Misses, Tier};

use super::batch::{Batch, SequenceInput};
use super::link::Link;
use super::model_runner::{Counters, ModelRunner};
use super::rebalance::ObservedStep;
use super::weights::WeightManager;
use crate::error::Error;
use crate::kv::PageTables;
use crate::load::PlanInputs;

/// A step of more tokens takes longer than pinning a slab does.
const LONG_STEP: usize = 512;
/// About how many checkpoints a request leaves in RAM.
const CHECKPOINTS_OF_AN_ANSWER: usize = 10;

impl ModelRunner {
    /// A GPU compiles kernels on first use, which would stall the first answer halfway. A pool with no room for a
    /// sequence belongs to a model that only reads another's pages.
    pub fn warm_up(&mut self) -> Result<(), Error> {
        let mut pages = PageTables::default();
        if self.device.gpu.is_some() && pages.restart(&mut self.kv.pool, self.model.graph.state, 1).is_ok() {
            self.step(&mut [SequenceInput::new(&[], &[0], 0, 1, &mut pages, None)])?;
            pages.release(&mut self.kv.pool);
            self.counters = Counters::default();
        }
        Ok(())
    }

    /// Changes the layout, if that is due or if the next step's pages could lack room. It may change the plan's chunk
    /// size, so it comes before a step is scheduled, or pages are filled.
    pub fn prepare_layout(&mut self) -> Result<(), Error> {
        self.wake(None)?;
        // A faster layout is no reason to fail requests that the old one can finish.
        if self.due.take().is_some_and(|due| self.change_to(due).is_err()) {
            self.rebalance.failed();
        }
        if !self.has_intact_weights() {
            self.lay_out()?;
        }
        while let Some(room) = self.kv.pool.outgrown(self.plan().layout.step_pages) {
            let min_room_pages = 2 * room.max(self.inputs().min_room_pages / 2 + 1);
            self.change_to(self.planner().plan(PlanInputs { min_room_pages, ..self.inputs() })?)?;
        }
        Ok(())
    }

    pub fn rebalance_for(&mut self, positions: usize) {
        let min_room_pages = 2 * self.kv.pool.held().max(positions / PAGE);
        self.due = self.planner().plan(PlanInputs { expected: positions, min_room_pages, ..self.inputs() }).ok();
    }

    /// Returns what [`outcore_ops::Program::run`] does. A failure may leave the inputs' states half written.
    pub fn step(&mut self, inputs: &mut [SequenceInput]) -> Result<&[f32], Error> {
        let batch = self.prepare_batch(inputs)?;
        let pages_read = self.kv.pool.end_step();
        self.counters.steps += 1;
        self.counters.tokens += batch.tokens() as u64;
        let step = ObservedStep {
            tokens: batch.tokens(),
            only_decodes: batch.only_decodes(),
            pages_read,
            pages_held: self.kv.pool.held(),
            corrected_rates: self.weights.as_mut().and_then(|weights| weights.corrected_rates(self.calibrated)),
        };
        let mut policy = std::mem::take(&mut self.rebalance);
        self.due = policy.observe(step, &self.current, self.planner());
        self.rebalance = policy;
        self.forward(&batch)
    }

    /// Has each input of the last step keep so many of its drafts. KV and sliding windows need nothing for that: the
    /// next step overwrites what the others have left there.
    pub fn keep_drafts(&mut self, counts: &[usize]) -> Result<(), Error> {
        if self.model.graph.state.is_recurrent() && counts.iter().any(|&count| count > 0) {
            self.weights.as_mut().expect("a step has run").keep(counts)?;
        }
        Ok(())
    }

    /// The most drafts that can join a step of so many tokens and rows of logits. They never make it a step of prefill.
    pub fn room_for_drafts(&self, tokens: usize, outputs: usize) -> usize {
        let layout = &self.plan().layout;
        let limits = if tokens <= layout.decode.limits.tokens { layout.decode.limits } else { layout.largest().limits };
        let room = limits.tokens.saturating_sub(tokens).min(limits.outputs.saturating_sub(outputs));
        if self.model.graph.state.is_recurrent() { room.min(limits.drafts) } else { room }
    }

    /// Whether its next step can take [`SequenceInput::draws`].
    pub fn takes_rounds(&self) -> bool {
        self.model.graph.embedding_table.is_some() && self.plan().layout.decode.placement.misses == Misses::None
    }

    /// Makes the pages that the inputs write to their own, and moves their pages as high up as they can be.
    pub fn prepare_batch<'a>(&mut self, inputs: &'a mut [SequenceInput]) -> Result<Batch<'a>, Error> {
        let state = self.model.graph.state;
        let mut kv = Vec::new();
        let mut states = Vec::new();
        let mut captures = Vec::new();
        for input in inputs.iter_mut() {
            // The rounds of a graph that only reads these pages write nothing.
            let rounds = self.model.graph.embedding_table.map_or(0, |_| input.draws.len());
            let positions = input.start..input.start + input.ids.len() + rounds;
            states.push(StateWrite { table: &mut input.pages.state, page_indexes: state.written(positions.clone()) });
            kv.push(KvWrite { table: &mut input.pages.kv, positions });
            let capture = input.capture.as_mut();
            captures.extend(
                capture.map(|it| StateWrite { table: &mut it.table, page_indexes: state.written(0..it.position) }),
            );
        }
        states.extend(captures);
        self.kv.prepare(&mut kv, &mut states)?;
        if self.kv.pool.vram_refused() {
            self.note_refusal(self.device.backend.memories().of(Tier::Vram));
        }
        let batch = Batch::new(inputs, &mut self.kv)?;
        self.work_beside(&batch)?;
        Ok(batch)
    }

    /// Starts what the KV cache can do beside a step, so that later steps need not wait for it.
    fn work_beside(&mut self, batch: &Batch) -> Result<(), Error> {
        if batch.tokens() > LONG_STEP {
            self.reserve_ram_for_checkpoints()?;
        }
        self.kv.allocate_ahead(0);
        // After its next checkpoint, each sequence goes on with a copy of its state.
        if !(batch.only_decodes() && self.kv.make_way(batch.sequences() * self.model.graph.state.recurrent_pages())?) {
            self.kv.write_in_background();
        }
        Ok(())
    }

    /// See [`crate::kv::KvCache::build_reserve`].
    pub fn reserve_ram_for_checkpoints(&mut self) -> Result<(), Error> {
        let state_pages = self.model.graph.state.recurrent_pages();
        Ok(self.kv.build_reserve(CHECKPOINTS_OF_AN_ANSWER * self.options.parallel * state_pages)?)
    }

    /// Runs the model over a batch.
    pub fn forward(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        let weights = self.weights.as_mut().expect("the weights are laid out");
        self.read_ahead.read(&self.model, batch.inputs, self.runtime.io_pool());
        batch.fill(&self.model, weights.prepare(batch)?, self.runtime.io_pool(), self.options.threads())?;
        thread::scope(|scope| {
            let mut links = Vec::new();
            let mut steps = Vec::new();
            for card in &mut self.other_cards {
                let [own, theirs] = Link::pair(&self.spare_buffers);
                let tokens = batch.tokens();
                let step = thread::Builder::new()
                    .name("outcore card".into())
                    .spawn_scoped(scope, move || card.step_as_peer(tokens, theirs));
                steps.push(step.map_err(outcore_ops::Error::NoThread)?);
                links.push(own);
            }
            let results = weights.run(batch, self.permits.as_deref(), links);
            for step in steps {
                match step.join().unwrap_or_else(|panic| resume_unwind(panic)) {
                    Ok(()) | Err(Error::Backend(outcore_ops::Error::PeerFailed)) => {}
                    Err(cause) => return Err(cause),
                }
            }
            Ok(results?)
        })
    }

    /// Runs a part of a graph that only receives rows and sends them back. Its pages hold nothing.
    fn step_as_peer(&mut self, tokens: usize, link: Link) -> Result<(), Error> {
        self.prepare_layout()?;
        let ids = vec![0; tokens];
        let mut pages = PageTables::default();
        pages.restart(&mut self.kv.pool, self.model.graph.state, tokens)?;
        let mut inputs = [SequenceInput::new(&[], &ids, 0, 0, &mut pages, None)];
        let outcome = self.prepare_batch(&mut inputs).and_then(|batch| {
            let weights = self.weights.as_mut().expect("the weights are laid out");
            weights.prepare(&batch)?;
            Ok(weights.run(&batch, None, vec![link]).map(drop)?)
        });
        self.kv.pool.end_step();
        self.counters.steps += 1;
        pages.release(&mut self.kv.pool);
        outcome
    }

    /// See [`outcore_ops::Program::profile`].
    pub fn profile(&mut self) -> Vec<KernelTime> {
        let mut times = self.weights.as_mut().map(WeightManager::profile).unwrap_or_default();
        for (index, card) in self.other_cards.iter_mut().enumerate() {
            let on_card =
                |time: KernelTime| KernelTime { name: format!("{} on card {}", time.name, index + 1), ..time };
            times.extend(card.profile().into_iter().map(on_card));
        }
        times
    }

    /// For benchmarks, before the load: whether sequences read the pages that they share together.
    pub fn set_shared_reads(&mut self, shared: bool) {
        let layout = &mut self.current.plan.layout;
        layout.prefill.iter_mut().chain([&mut layout.decode]).for_each(|phase| phase.placement.shares_reads = shared);
    }
}
