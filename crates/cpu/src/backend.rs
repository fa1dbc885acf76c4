//! The CPU as a [`Backend`].
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use outcore_ops::{
    Backend, Error, Fence, Graph, Host, Inputs, JournalEntry, KernelTime, Limits, Memories, MemoryId, Move, Needs,
    Place, Placement, Program, Run, SlabId, SlabIo, SlabTable,
};
use outcore_system::Mapping;

use crate::Isa;
use crate::kernels::{Kernels, Workspace};
use crate::pool::Pool;
use crate::schedule::Schedule;
use crate::slabs::{Grid, Slabs};
use crate::step::{CompiledGraph, Step};

/// Runs graphs in RAM. The instruction set and the number of threads change no bit of a result.
///
/// Clones share their slabs and their threads, which they take by turns.
#[derive(Clone)]
pub struct Cpu {
    pub(crate) kernels: Arc<dyn Kernels>,
    pool: Arc<Mutex<Pool<Workspace>>>,
    slabs: Arc<SlabTable<Mapping>>,
}

impl Cpu {
    const MAX_THREADS: usize = 1024;

    /// `threads` counts the one that calls [`Program::run`].
    pub fn new(isa: Isa, threads: usize) -> Result<Self, Error> {
        let lacking = || Error::Device(format!("this CPU lacks {isa}\n  use {}", Isa::best()));
        Self::with_kernels(isa.kernels().ok_or_else(lacking)?, threads)
    }

    pub(crate) fn with_kernels(kernels: Box<dyn Kernels>, threads: usize) -> Result<Self, Error> {
        Ok(Self { kernels: kernels.into(), pool: Arc::new(Mutex::new(Self::start(threads)?)), slabs: Arc::default() })
    }

    /// Restarts the pool with this many threads. After a failure the pool has only the caller's thread.
    pub fn set_threads(&self, threads: usize) -> Result<(), Error> {
        let mut pool = self.pool();
        if pool.threads() != threads {
            // The old threads end first, so that there are never more than either count.
            *pool = Self::start(1)?;
            *pool = Self::start(threads)?;
        }
        Ok(())
    }

    fn start(threads: usize) -> Result<Pool<Workspace>, Error> {
        if !(1..=Self::MAX_THREADS).contains(&threads) {
            let most = Self::MAX_THREADS;
            return Err(Error::Device(format!("cannot run on {threads} threads\n  set --threads from 1 to {most}")));
        }
        Pool::new(threads)
            .map_err(|error| Error::Device(format!("cannot start {threads} threads: {error}\n  lower --threads")))
    }

    /// A pool is as good as before after a task has panicked.
    pub(crate) fn pool(&self) -> MutexGuard<'_, Pool<Workspace>> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SlabIo for Cpu {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        let slab = self.slabs.get(place.slab);
        // SAFETY: writers keep to ranges that nothing else is using.
        unsafe { Grid::within(&slab, place, 1, bytes.len()).write(0, 0..bytes.len()) }.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        let slab = self.slabs.get(place.slab);
        // SAFETY: readers keep to ranges that nothing is writing.
        out.copy_from_slice(unsafe { Grid::within(&slab, place, 1, out.len()).row(0) });
        Ok(())
    }
}

impl Backend for Cpu {
    fn memories(&self) -> Memories {
        Memories::CPU
    }

    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        Schedule::new(graph, limits, &*self.kernels).needs
    }

    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        if memory != MemoryId::Pageable {
            return Err(Error::Device("the CPU has no VRAM, and pins no RAM\n  place everything in RAM".into()));
        }
        self.slabs.insert(slab, Mapping::new(bytes).ok_or(Error::OutOfMemory { memory, bytes })?);
        Ok(())
    }

    fn release(&self, slab: SlabId) {
        self.slabs.remove(slab);
    }

    fn copy(&self, moves: &[Move]) -> Result<Fence, Error> {
        for &Move { from, to, bytes } in moves {
            let source = self.slabs.get(from.slab);
            // SAFETY: nothing writes to the source of a move, and its two extents lie apart.
            self.write(to, unsafe { Grid::within(&source, from, 1, bytes).row(0) })?;
        }
        Ok(Fence::signalled())
    }

    fn compile(&self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<Box<dyn Program>, Error> {
        let schedule = Schedule::new(&graph, limits, &*self.kernels);
        let layers = graph.expert_layers();
        let exchange = self.slabs.get(placement.exchange.slab);
        let compiled = CompiledGraph { graph, limits, placement, schedule, layers };
        Ok(Box::new(CpuProgram { cpu: self.clone(), compiled, exchange, journaled: Vec::new(), times: None }))
    }
}

struct CpuProgram {
    cpu: Cpu,
    compiled: CompiledGraph,
    /// The slab of the inputs and the logits.
    exchange: Arc<Mapping>,
    /// What the last step has put in the journal.
    journaled: Vec<JournalEntry>,
    /// Each fused op's time by its name, once profiling has begun.
    times: Option<BTreeMap<String, KernelTime>>,
}

impl Program for CpuProgram {
    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        let CompiledGraph { graph, limits, placement, schedule, .. } = &self.compiled;
        assert!(tokens <= limits.tokens);
        let rows = |offset: usize, width: usize| {
            let grid = Grid::within(&self.exchange, placement.exchange.after(offset), 1, tokens * width);
            // SAFETY: the two inputs do not overlap, and they borrow the program exclusively.
            unsafe { grid.write(0, 0..grid.width()) }
        };
        Inputs { embeddings: rows(0, graph.input_width()), rotations: rows(schedule.rotations, graph.rotation_width()) }
    }

    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        let compiled = &self.compiled;
        let slabs = Slabs(self.cpu.slabs.view_of_step(&compiled.placement, runs));
        let step = Step::new(compiled, &slabs, &*self.cpu.kernels, runs);
        for fused_op in &compiled.schedule.fused_ops {
            if fused_op.starts_layer(&compiled.graph) {
                host.between_layers();
            }
            let start = Instant::now();
            step.run(fused_op, &mut self.cpu.pool(), host)?;
            step.report_routings(fused_op, host);
            if let Some(times) = &mut self.times {
                let seconds = start.elapsed().as_secs_f64();
                let name = fused_op.name(&compiled.graph);
                let total = times.entry(name.clone()).or_insert(KernelTime { name, calls: 0, seconds: 0.0 });
                total.calls += 1;
                total.seconds += seconds;
            }
        }
        self.journaled = step.journaled;
        let outputs = runs.iter().map(|run| run.outputs).sum();
        let floats = outputs * compiled.graph.shape(compiled.graph.logits()).width;
        let exported = compiled.graph.exported_floats(runs.iter().map(|run| run.tokens).sum(), outputs);
        let start = compiled.placement.exchange.after(compiled.schedule.logits - exported * size_of::<f32>());
        // SAFETY: the step has ended, and the logits borrow the program exclusively.
        Ok(unsafe { Grid::within(&self.exchange, start, 1, exported + floats).row(0) })
    }

    fn keep(&mut self, counts: &[usize]) -> Result<(), Error> {
        let entries = JournalEntry::kept(std::mem::take(&mut self.journaled), counts);
        let runs: Vec<Run> = entries.iter().map(JournalEntry::run).collect();
        let slabs = Slabs(self.cpu.slabs.view_of_step(&self.compiled.placement, &runs));
        Step::new(&self.compiled, &slabs, &*self.cpu.kernels, &[]).keep(&entries, &mut self.cpu.pool());
        Ok(())
    }

    /// No step reads what an earlier one has left in scratch memory.
    fn forget_scratch(&mut self) {}

    fn profile(&mut self) -> Vec<KernelTime> {
        self.times.replace(BTreeMap::new()).unwrap_or_default().into_values().collect()
    }
}
