//! A GPU on which a probe's experts all miss, and on which the last layer's victims are all better than any miss.

use std::sync::{Arc, Mutex};

use outcore_ops::scalar::Choice;
use outcore_ops::{
    Backend, CachedExpert, Error, ExpertTable, Fence, Graph, Host, Inputs, KernelTime, Limits, Memories, MemoryId,
    Misses, Move, Needs, Place, Placement, Program, Run, SlabId, SlabIo, Tier, Victim,
};
use outcore_vulkan::Gpu;

/// What the last layer did in one step, by the experts' indexes in that layer.
#[derive(Default)]
pub struct Routed {
    pub chosen: Vec<usize>,
    pub fetched: Vec<usize>,
}

pub struct ColdCache {
    pub gpu: Gpu,
    pub steps: Arc<Mutex<Vec<Routed>>>,
}

impl SlabIo for ColdCache {
    fn write(&self, place: Place, bytes: &[u8]) -> Result<(), Error> {
        self.gpu.write(place, bytes)
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Error> {
        self.gpu.read(place, out)
    }
}

impl Backend for ColdCache {
    fn memories(&self) -> Memories {
        self.gpu.memories()
    }

    fn needs(&self, graph: &Graph, limits: Limits) -> Needs {
        self.gpu.needs(graph, limits)
    }

    fn allocate(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        self.gpu.allocate(slab, memory, bytes)
    }

    fn release(&self, slab: SlabId) {
        self.gpu.release(slab);
    }

    fn copy(&self, moves: &[Move]) -> Result<Fence, Error> {
        self.gpu.copy(moves)
    }

    fn compile(&self, graph: Arc<Graph>, limits: Limits, placement: Placement) -> Result<Box<dyn Program>, Error> {
        let layers = graph.expert_layers();
        let last = &layers[layers.len() - 1];
        let slab = placement.exchange.slab.owner.slab(placement.exchange.slab.index + 1);
        self.allocate(slab, self.memories().of(Tier::Vram), ExpertTable::MAX_VICTIMS * last.bytes)?;
        let mut slots = vec![Vec::new(); layers.len() - 1];
        slots.push((0..ExpertTable::MAX_VICTIMS).map(|slot| Place { slab, offset: slot * last.bytes }).collect());
        let program = self.gpu.compile(graph, limits, Placement { misses: Misses::Fetch, ..placement })?;
        Ok(Box::new(ColdProgram { program, slots, first_expert: last.experts.start, steps: self.steps.clone() }))
    }
}

struct ColdProgram {
    program: Box<dyn Program>,
    /// The slots of each layer's victims.
    slots: Vec<Vec<Place>>,
    first_expert: usize,
    steps: Arc<Mutex<Vec<Routed>>>,
}

impl Program for ColdProgram {
    fn inputs(&mut self, tokens: usize) -> Inputs<'_> {
        self.program.inputs(tokens)
    }

    fn run(&mut self, runs: &[Run], host: &mut dyn Host) -> Result<&[f32], Error> {
        let mut table = host.expert_table().clone();
        table.in_vram.fill(false);
        table.host_copies = table.places.clone();
        // The first layer's first expert stands for every slot's holder.
        table.scores[0] = 1000.0;
        let holder = table.places[0].map(|host_copy| CachedExpert { expert: 0, host_copy });
        let victims = |slots: &Vec<Place>| slots.iter().map(|&slot| Victim { slot, holder }).collect();
        table.victims = self.slots.iter().map(victims).collect();
        let mut host = ColdHost { table, first_expert: self.first_expert, routed: Routed::default() };
        let results = self.program.run(runs, &mut host);
        self.steps.lock().unwrap().push(host.routed);
        results
    }

    fn keep(&mut self, counts: &[usize]) -> Result<(), Error> {
        self.program.keep(counts)
    }

    fn forget_scratch(&mut self) {
        self.program.forget_scratch();
    }

    fn profile(&mut self) -> Vec<KernelTime> {
        self.program.profile()
    }
}

struct ColdHost {
    table: ExpertTable,
    first_expert: usize,
    routed: Routed,
}

impl Host for ColdHost {
    fn expert_table(&self) -> &ExpertTable {
        &self.table
    }

    fn load_routed_experts(&mut self, _layer: usize, choices: &[Choice]) {
        self.routed.chosen = choices.iter().map(|choice| choice.expert as usize).collect();
    }

    fn claimed(&mut self, _layer: usize, _victim: usize, expert: usize) {
        self.routed.fetched.push(expert - self.first_expert);
    }
}
