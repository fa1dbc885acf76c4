//! Submits a recorded step part by part, and does what the host must do between the parts.

use outcore_ops::{Error, Graph, Host, MatrixId, Misses, Path, Placement, Task, Value};

use crate::driver::{Device, Lane, Mover, Recording, Slabs};
use crate::kernels::Pause;
use crate::program::Program;
use crate::streams::Load;

pub struct Runner<'a> {
    pub graph: &'a Graph,
    pub program: &'a Program,
    pub placement: &'a Placement,
    pub device: &'a Device,
    pub slabs: &'a Slabs,
    pub exchange: &'a mut [u8],
    pub mover: &'a mut Mover,
    pub loads: &'a mut [Load],
    pub host: &'a mut dyn Host,
    pub tokens: usize,
    pub outputs: usize,
    /// What this step does with misses.
    pub misses: Misses,
}

impl Runner<'_> {
    pub fn run(&mut self, recording: &mut Recording) -> Result<(), Error> {
        let routing = &self.program.routing;
        let routed_after = self.misses != Misses::None && !self.placement.experts_supplied;
        if routed_after {
            (0..routing.layers.len()).for_each(|layer| self.write_layer(layer, |_| true));
        }
        if self.misses == Misses::Fetch {
            routing.write_victims(self.exchange, self.host.directory(), |place| self.slabs.address(place));
        }
        // Whatever happens, kernels must have ended before the host goes on to use their memory.
        let submitted = self.submit(recording);
        let finished = recording.finish();
        let moved = if self.loads.is_empty() { Ok(()) } else { self.mover.finish() };
        submitted.and(finished).and(moved)?;
        if routed_after {
            routing.report(self.exchange, self.tokens, self.misses == Misses::Fetch, self.host)?;
        }
        Ok(())
    }

    fn submit(&mut self, recording: &mut Recording) -> Result<(), Error> {
        // For each load that has started, the transfer timeline's value at its end.
        let mut arrivals = vec![None; self.loads.len()];
        for load in 0..2 {
            self.start_load(load, None, &mut arrivals)?;
        }
        let (mut awaited, mut mark) = (None, 0);
        for part in 0..recording.parts() {
            let done = recording.submit(part, awaited.take())?;
            for pause in recording.pauses(part) {
                match *pause {
                    Pause::Supply(matrix) => {
                        self.device.wait(Lane::Compute, done)?;
                        self.host.supply(matrix)?;
                    }
                    Pause::Routed(layer) => {
                        self.device.wait(Lane::Compute, done)?;
                        self.supply_experts(layer)?;
                    }
                    Pause::Enter(load) if self.loads[load].supplied => {
                        awaited = Some(self.mover.start(self.slabs, &self.loads[load].moves, false, Some(done))?);
                    }
                    Pause::Enter(load) => awaited = arrivals[load],
                    Pause::Leave(load) => self.start_load(load + 2, Some(done), &mut arrivals)?,
                    Pause::Mark => mark = done,
                    Pause::Rows(input, ref matrices) => {
                        self.device.wait(Lane::Compute, mark)?;
                        self.compute_rows(input, matrices);
                    }
                    Pause::Experts(layer) => {
                        self.device.wait(Lane::Compute, mark)?;
                        self.compute_experts(layer);
                    }
                }
            }
        }
        Ok(())
    }

    fn start_load(&mut self, index: usize, after: Option<u64>, arrivals: &mut [Option<u64>]) -> Result<(), Error> {
        if let Some(load) = self.loads.get(index).filter(|load| !load.supplied) {
            arrivals[index] = Some(self.mover.start(self.slabs, &load.moves, false, after)?);
        }
        Ok(())
    }

    /// Writes a layer's entries. If it has a load, that takes those of its experts in RAM that are `wanted`.
    fn write_layer(&mut self, layer: usize, wanted: impl Fn(usize) -> bool) {
        let (directory, routing) = (self.host.directory(), &self.program.routing);
        let mut load = self.loads.iter_mut().find(|load| load.layer == Some(layer));
        load.iter_mut().for_each(|load| load.moves.clear());
        routing.write_layer(self.exchange, layer, directory, |expert| match directory.places[expert] {
            Some(place) if directory.cached[expert] => self.slabs.address(place),
            Some(place) if self.misses != Misses::Cpu && wanted(expert) => {
                let streamed = load.as_mut().and_then(|load| load.add(place, 1, routing.layers[layer].bytes));
                self.slabs.address(streamed.map_or(place, |(bay, _)| bay))
            }
            _ => 0,
        });
    }

    fn supply_experts(&mut self, layer: usize) -> Result<(), Error> {
        let routing = &self.program.routing;
        let (choices, experts) = (routing.choices(self.exchange, layer, self.tokens), &routing.layers[layer].experts);
        self.host.routed(layer, choices)?;
        let mut chosen = vec![false; experts.len()];
        choices.iter().for_each(|choice| chosen[choice.expert as usize] = true);
        self.write_layer(layer, |expert| chosen[expert - experts.start]);
        Ok(())
    }

    fn input_bytes(&self, input: Value) -> std::ops::Range<usize> {
        let shape = self.graph.shape(input);
        self.program.cpu_input..self.program.cpu_input + shape.rows.count(self.tokens, self.outputs) * shape.width * 4
    }

    fn compute_rows(&mut self, input: Value, matrices: &[MatrixId]) {
        let mut strips = Vec::new();
        for &id in matrices {
            for run in self.placement.matrices[id.0].iter().filter(|run| run.path == Path::Cpu) {
                strips
                    .push((id, self.slabs.read(run.place, run.strips.len() * self.graph.matrices[id.0].strip_bytes())));
            }
        }
        let input = bytemuck::cast_slice(&self.exchange[self.input_bytes(input)]);
        let results: &[u8] = bytemuck::cast_slice(self.host.compute(self.graph, Task::Rows { input, strips }));
        self.exchange[self.program.cpu_results..][..results.len()].copy_from_slice(results);
    }

    fn compute_experts(&mut self, index: usize) {
        let (directory, layer) = (self.host.directory(), &self.program.routing.layers[index]);
        let (mut missed, mut slots) = (Vec::new(), Vec::new());
        for (slot, choice) in self.program.routing.choices(self.exchange, index, self.tokens).iter().enumerate() {
            let expert = layer.experts.start + choice.expert as usize;
            if let Some(place) = directory.places[expert].filter(|_| !directory.cached[expert]) {
                missed.push(slot);
                slots.push((slot / layer.used, self.slabs.read(place, layer.bytes)));
            }
        }
        if missed.is_empty() {
            return;
        }
        let input = bytemuck::cast_slice(&self.exchange[self.input_bytes(layer.input)]);
        let results: &[u8] = bytemuck::cast_slice(self.host.compute(self.graph, Task::Experts { layer, input, slots }));
        for (slot, row) in missed.iter().zip(results.chunks(results.len() / missed.len())) {
            self.exchange[self.program.cpu_results + slot * row.len()..][..row.len()].copy_from_slice(row);
        }
    }
}
