//! A stage of matrices, with all that surrounds it: its pass, its load, its supply, and the CPU's share.

use outcore_ops::layout::STRIP;
use outcore_ops::{MatrixId, Misses, Path, Value};

use super::{Arguments, Dispatch, Pause, Setting, Shader, Step, Wave, Waves};
use crate::program::Form;
use crate::stages::Product;

impl Step<'_> {
    pub(super) fn product(&self, product: &Product, waves: &mut Waves) {
        let Product { input, pass, routing, ref targets } = *product;
        let runs = || targets.iter().flat_map(|(id, _)| &self.placement.matrices[id.0]);
        let helped = self.helped && runs().any(|run| run.path == Path::Cpu);
        let inline = pass.filter(|pass| !helped && self.can_inline(product, pass));
        if let (Some(pass), None) = (pass, inline) {
            waves.push(self.row_pass(pass));
        }
        let layer = routing.map(|routing| self.layer(routing).1);
        let first = layer.map_or(targets[0].0, |layer| layer.matrices[0].0);
        let load = self.loads.iter().position(|load| load.matrix == first);
        let is_last = layer.is_none_or(|layer| targets.iter().any(|&(_, result)| result == layer.output));

        let supplied =
            targets.iter().find(|(id, _)| self.placement.matrices[id.0].iter().any(|run| run.path == Path::Supplied));
        waves.pause(supplied.map(|&(id, _)| Pause::Supply(id)));
        if helped {
            waves.push(Wave::of("export", self.export(input)));
            waves.pause(Some(Pause::Mark));
        }
        waves.pause(load.filter(|_| targets[0].0 == first).map(Pause::Enter));
        self.expand(product).into_iter().for_each(|wave| waves.push(wave));
        waves.push(self.project(product, inline));
        waves.pause(load.filter(|_| is_last).map(Pause::Leave));
        if helped {
            waves.pause(Some(Pause::Rows(input, targets.iter().map(|&(id, _)| id).collect())));
            waves.push(self.import_rows(targets));
        }
        if let Some(routing) = routing.filter(|_| is_last && self.misses == Misses::Cpu) {
            self.import_experts(routing, waves);
        }
    }

    /// Gives the CPU its input.
    pub(super) fn export(&self, input: Value) -> Dispatch {
        self.copy(self.buffer(input, Form::Floats), self.exchange(self.program.cpu_input), self.float_bytes(input))
    }

    /// The CPU's results are as [`outcore_ops::Task::Rows`] says.
    fn import_rows(&self, targets: &[(MatrixId, Value)]) -> Wave {
        let (mut source, mut dispatches) = (self.exchange(self.program.cpu_results), Vec::new());
        for &(id, result) in targets {
            let (stride, count) = (self.graph.matrices[id.0].rows, self.count(result));
            for run in self.placement.matrices[id.0].iter().filter(|run| run.path == Path::Cpu) {
                let (first, padded) = (run.strips.start * STRIP, run.strips.len() * STRIP);
                let addresses = [source, self.buffer(result, Form::Floats) + 4 * first as u64, 0];
                dispatches.push(self.import(count, [padded.min(stride - first), padded, stride], addresses));
                source += (4 * count * padded) as u64;
            }
        }
        Wave { name: "import".into(), dispatches, then: Vec::new() }
    }

    /// `sizes` and `addresses` are the arguments of `import.comp`.
    pub(super) fn import(&self, rows: usize, sizes: [usize; 3], addresses: [u64; 3]) -> Dispatch {
        let kernel = self.kernel(Shader::Import, 256).with([(Setting::Routed, (addresses[2] != 0).into())]);
        Dispatch {
            kernel,
            groups: [rows, sizes[0].div_ceil(256), 1],
            arguments: Arguments::new(&sizes, &[], &addresses),
            work: 0,
        }
    }
}
