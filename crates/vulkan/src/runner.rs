//! Submits a recorded step part by part, and does what the host must do between the parts.

use outcore_ops::history::AttentionTask;
use outcore_ops::{Attention, Error, Graph, Host, MatrixId, Misses, Path, Placement, Run, Task, Value, WeightLoad};

use crate::driver::{Device, Lane, Mover, Recording, Slabs};
use crate::history::{CpuPart, Itinerary};
use crate::kernels::Pause;
use crate::program::CompiledGraph;

pub struct Runner<'a> {
    pub graph: &'a Graph,
    pub program: &'a CompiledGraph,
    pub placement: &'a Placement,
    pub device: &'a Device,
    pub slabs: &'a Slabs,
    pub exchange: &'a mut [u8],
    pub mover: &'a mut Mover,
    pub loads: &'a mut [WeightLoad],
    pub host: &'a mut dyn Host,
    pub runs: &'a [Run<'a>],
    pub itinerary: &'a Itinerary,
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
            routing.write_victims(self.exchange, self.host.expert_table(), |place| self.slabs.address(place));
        }
        // Whatever happens, kernels must have ended before the host goes on to use their memory.
        let submitted = self.submit(recording);
        let finished = recording.finish();
        let moved = if self.loads.is_empty() { Ok(()) } else { self.mover.finish() };
        submitted.and(finished).and(moved)?;
        if routed_after {
            routing.report(self.exchange, self.itinerary.shape.tokens, self.misses == Misses::Fetch, self.host)?;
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
                    Pause::Layer => {
                        self.device.wait(Lane::Compute, done)?;
                        self.host.between_layers();
                    }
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
                    Pause::SupplyHistory(ref layer, pass) => {
                        self.device.wait(Lane::Compute, done)?;
                        self.supply_kv(layer, pass)?;
                    }
                    Pause::History(ref layer, pass) => {
                        self.device.wait(Lane::Compute, mark)?;
                        self.attend(layer, pass);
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
        let (directory, routing) = (self.host.expert_table(), &self.program.routing);
        let mut load = self.loads.iter_mut().find(|load| load.layer == Some(layer));
        load.iter_mut().for_each(|load| load.moves.clear());
        routing.write_layer(self.exchange, layer, directory, |expert| match directory.places[expert] {
            Some(place) if directory.cached[expert] => self.slabs.address(place),
            Some(place) if self.misses != Misses::Cpu && wanted(expert) => {
                let streamed = load.as_mut().and_then(|load| load.add(place, 1, routing.layers[layer].bytes));
                self.slabs.address(streamed.map_or(place, |staged| staged.place))
            }
            _ => 0,
        });
    }

    fn supply_experts(&mut self, layer: usize) -> Result<(), Error> {
        let routing = &self.program.routing;
        let (choices, experts) =
            (routing.choices(self.exchange, layer, self.itinerary.shape.tokens), &routing.layers[layer].experts);
        self.host.routed(layer, choices)?;
        let mut chosen = vec![false; experts.len()];
        choices.iter().for_each(|choice| chosen[choice.expert as usize] = true);
        self.write_layer(layer, |expert| chosen[expert - experts.start]);
        Ok(())
    }

    fn supply_kv(&mut self, layer: &Attention, pass: usize) -> Result<(), Error> {
        let rows = self.exchange[self.program.ram_bay..].chunks_mut(self.graph.layer_page_bytes());
        let pages = self.itinerary.windows[pass].staged.iter().zip(rows);
        let pages = pages.filter_map(|(staged, row)| Some((staged.page.slot()?, &mut row[..layer.bytes()])));
        self.host.supply_kv(layer, pages.collect())
    }

    fn attend(&mut self, layer: &Attention, pass: usize) {
        let (shape, width) = (&self.itinerary.shape, layer.heads.queries * layer.heads.size);
        let rows = shape.full.passes[pass].helped.as_ref().map_or(0, |rows| rows.len());
        let part = |CpuPart { run, tokens, segments }: &CpuPart| {
            let places = segments.iter().flat_map(|&at| self.runs[*run].segment(at)).filter_map(|page| page.place());
            (tokens.clone(), places.map(|place| self.slabs.bytes(place.after(layer.offset), layer.bytes())).collect())
        };
        let parts = self.itinerary.cpu_parts[pass].iter().map(part).collect();
        let (inputs, results) = self.exchange[..self.program.ram_bay].split_at_mut(self.program.cpu_results);
        let queries = bytemuck::cast_slice(&inputs[self.program.cpu_input..][..shape.tokens * width * 2]);
        let (vectors, states) = bytemuck::cast_slice_mut(results).split_at_mut(rows * width);
        self.host.attend(AttentionTask { layer, queries, parts, vectors, states });
    }

    fn input_bytes(&self, input: Value) -> std::ops::Range<usize> {
        let shape = self.graph.shape(input);
        self.program.cpu_input
            ..self.program.cpu_input
                + shape.rows.count(self.itinerary.shape.tokens, self.itinerary.shape.outputs) * shape.width * 4
    }

    fn compute_rows(&mut self, input: Value, matrices: &[MatrixId]) {
        let mut strips = Vec::new();
        for &id in matrices {
            for run in self.placement.matrices[id.0].iter().filter(|run| run.path == Path::Cpu) {
                strips.push((
                    id,
                    self.slabs.bytes(run.place, run.strips.len() * self.graph.matrices[id.0].strip_bytes()),
                ));
            }
        }
        let input = bytemuck::cast_slice(&self.exchange[self.input_bytes(input)]);
        let results: &[u8] = bytemuck::cast_slice(self.host.compute(self.graph, Task::Rows { input, strips }));
        self.exchange[self.program.cpu_results..][..results.len()].copy_from_slice(results);
    }

    fn compute_experts(&mut self, index: usize) {
        let (directory, layer) = (self.host.expert_table(), &self.program.routing.layers[index]);
        let (mut missed, mut slots) = (Vec::new(), Vec::new());
        for (slot, choice) in
            self.program.routing.choices(self.exchange, index, self.itinerary.shape.tokens).iter().enumerate()
        {
            let expert = layer.experts.start + choice.expert as usize;
            if let Some(place) = directory.places[expert].filter(|_| !directory.cached[expert]) {
                missed.push(slot);
                slots.push((slot / layer.used, choice.expert as usize, self.slabs.bytes(place, layer.bytes)));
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
