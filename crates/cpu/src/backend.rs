//! The CPU as a [`Backend`].
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use outcore_ops::{
    Backend, Error, Graph, Host, Inputs, KernelTime, Limits, Move, Needs, Placement, Run, SlabId, Tier, Writer,
};

use crate::Isa;
use crate::kernels::{Kernels, Workspace};
use crate::pool::Pool;
use crate::schedule::{Schedule, Stage};
use crate::slabs::Slabs;
use crate::step::{Bound, Step};

/// Runs graphs in RAM. The instruction set and the number of threads change no bit of a result.
pub struct Cpu {
    pub(crate) kernels: Box<dyn Kernels>,
    pub(crate) pool: Pool<Workspace>,
    slabs: Slabs,
    bound: Option<Bound>,
    /// Calls and seconds by name, once profiling has begun.
    times: Option<BTreeMap<String, (u64, f64)>>,
}

impl Cpu {
    const MAX_THREADS: usize = 1024;

    /// `threads` counts the one that calls [`Backend::step`].
    pub fn new(isa: Isa, threads: usize) -> Result<Self, Error> {
        let lacking = || Error::Device(format!("this CPU lacks {isa}\n  use {}", Isa::best()));
        Self::with_kernels(isa.kernels().ok_or_else(lacking)?, threads)
    }

    /// Makes the `chosen` slabs those of `owner`, or without one gives them back.
    pub fn borrow_slabs(&mut self, owner: Option<&Self>, chosen: fn(SlabId) -> bool) {
        self.slabs.borrow(owner.map(|owner| &owner.slabs), chosen);
    }

    pub(crate) fn with_kernels(kernels: Box<dyn Kernels>, threads: usize) -> Result<Self, Error> {
        if !(1..=Self::MAX_THREADS).contains(&threads) {
            let most = Self::MAX_THREADS;
            return Err(Error::Device(format!("cannot run on {threads} threads\n  set --threads from 1 to {most}")));
        }
        let pool = Pool::new(threads)
            .map_err(|error| Error::Device(format!("cannot start {threads} threads: {error}\n  lower --threads")))?;
        Ok(Self { kernels, pool, slabs: Slabs::default(), bound: None, times: None })
    }
}

impl Backend for Cpu {
    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        Schedule::new(graph, limits, &*self.kernels).needs
    }

    fn allocate(&mut self, slab: SlabId, tier: Tier, bytes: usize) -> Result<(), Error> {
        match tier {
            Tier::Ram => self.slabs.allocate(slab, bytes),
            Tier::Vram => Err(Error::Device("the CPU has no VRAM\n  place everything in RAM".into())),
        }
    }

    fn release(&mut self, slab: SlabId) {
        self.slabs.release(slab);
    }

    fn writer(&self) -> Box<dyn Writer> {
        Box::new(self.slabs.clone())
    }

    fn start_moves(&mut self, moves: &[Move]) -> Result<(), Error> {
        // SAFETY: no step is running, and a move's two extents lie apart.
        let source = |step: &Move| unsafe { self.slabs.grid(step.from, 1, step.bytes).row(0) };
        moves.iter().try_for_each(|step| self.slabs.write(step.to, source(step)))
    }

    fn bind(&mut self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<(), Error> {
        let (schedule, layers) = (Schedule::new(&graph, limits, &*self.kernels), graph.expert_layers());
        self.bound = Some(Bound { graph, limits, placement, schedule, layers });
        Ok(())
    }

    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let Bound { graph, limits, placement, schedule, .. } = self.bound.as_ref().expect("a graph is bound");
        assert!(tokens <= limits.tokens);
        let [embeddings, rotations] =
            [(0, graph.input_width()), (schedule.rotations, graph.rotation_width())].map(|(offset, width)| {
                let grid = self.slabs.grid(placement.exchange.after(offset), 1, tokens * width);
                // SAFETY: the two do not overlap, and they borrow the back end exclusively.
                unsafe { grid.write(0, 0..grid.width()) }
            });
        Inputs { embeddings, rotations }
    }

    fn step(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        let bound = self.bound.as_ref().expect("a graph is bound");
        let step = Step::new(bound, &self.slabs, &*self.kernels, runs);
        for stage in &bound.schedule.stages {
            if matches!(stage, Stage::Attend { .. } | Stage::Recur { .. }) {
                host.between_layers();
            }
            let start = Instant::now();
            step.run(stage, &mut self.pool, host)?;
            if let Some(times) = &mut self.times {
                let seconds = start.elapsed().as_secs_f64();
                let total = times.entry(stage.name(&bound.graph)).or_default();
                *total = (total.0 + 1, total.1 + seconds);
            }
        }
        let floats = runs.iter().map(|run| run.outputs).sum::<usize>() * bound.graph.shape(bound.graph.logits()).width;
        let exported = runs.iter().map(|run| run.tokens).sum::<usize>() * bound.graph.exported_width();
        let start = bound.placement.exchange.after(bound.schedule.logits - exported * size_of::<f32>());
        // SAFETY: the step has ended, and the logits borrow the back end exclusively.
        Ok(unsafe { self.slabs.grid(start, 1, exported + floats).row(0) })
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        let times = self.times.replace(BTreeMap::new()).unwrap_or_default();
        times.into_iter().map(|(name, (calls, seconds))| KernelTime { name, calls, seconds }).collect()
    }
}
