//! A wrapper round a back end, through which tests make it fail or go wrong.

use std::sync::Arc;

use crate::{
    Backend, Error, Fence, Graph, Host, Inputs, KernelTime, Limits, Memories, MemoryId, Move, Needs, Place, Placement,
    Program, Run, SlabId, SlabIo,
};

/// Sees a back end's calls. An error takes the place of the call.
pub trait Tamper: Send + Sync + 'static {
    fn before_allocation(&self, _slab: SlabId, _memory: MemoryId, _bytes: usize) -> Result<(), Error> {
        Ok(())
    }

    fn after_release(&self, _slab: SlabId) {}

    /// The hook may change the moves.
    fn before_copy(&self, _moves: &mut Vec<Move>) -> Result<(), Error> {
        Ok(())
    }

    fn before_compiling(&self, _limits: Limits) {}

    fn before_step(&self) -> Result<(), Error> {
        Ok(())
    }

    fn before_keeping(&self) -> Result<(), Error> {
        Ok(())
    }

    /// The hook may change the results of a step of so many tokens.
    fn after_step(&self, _tokens: usize, _results: &mut [f32]) -> Result<(), Error> {
        Ok(())
    }
}

pub struct Tampered<T: ?Sized> {
    backend: Arc<dyn Backend>,
    tamper: Arc<T>,
}

impl<T: Tamper + ?Sized> Tampered<T> {
    pub fn new(backend: Arc<dyn Backend>, tamper: Arc<T>) -> Self {
        Self { backend, tamper }
    }

    pub fn tamper(&self) -> &T {
        &self.tamper
    }
}

impl<T: Tamper + ?Sized> SlabIo for Tampered<T> {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        self.backend.write(place, bytes)
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        self.backend.read(place, out)
    }
}

impl<T: Tamper + ?Sized> Backend for Tampered<T> {
    fn memories(&self) -> Memories {
        self.backend.memories()
    }

    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        self.backend.needs(graph, limits)
    }

    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        self.tamper.before_allocation(slab, memory, bytes)?;
        self.backend.allocate(slab, memory, bytes)
    }

    fn release(&self, slab: SlabId) {
        self.backend.release(slab);
        self.tamper.after_release(slab);
    }

    fn copy(&self, moves: &[Move]) -> Result<Fence, Error> {
        let mut moves = moves.to_vec();
        self.tamper.before_copy(&mut moves)?;
        self.backend.copy(&moves)
    }

    fn compile(&self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<Box<dyn Program>, Error> {
        self.tamper.before_compiling(limits);
        let program = self.backend.compile(graph, limits, placement)?;
        Ok(Box::new(TamperedProgram { program, tamper: self.tamper.clone(), results: Vec::new() }))
    }
}

struct TamperedProgram<T: ?Sized> {
    program: Box<dyn Program>,
    tamper: Arc<T>,
    results: Vec<f32>,
}

impl<T: Tamper + ?Sized> Program for TamperedProgram<T> {
    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        self.program.inputs(tokens)
    }

    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        self.tamper.before_step()?;
        self.program.run(runs, host)?.clone_into(&mut self.results);
        self.tamper.after_step(runs.iter().map(|run| run.tokens).sum(), &mut self.results)?;
        Ok(&self.results)
    }

    fn keep(&mut self, counts: &[usize]) -> Result<(), Error> {
        self.tamper.before_keeping()?;
        self.program.keep(counts)
    }

    fn forget_scratch(&mut self) {
        self.program.forget_scratch();
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.program.profile()
    }
}
