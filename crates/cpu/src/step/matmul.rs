//! Matmuls: which weights meet which rows of the input.

use outcore_ops::layout::STRIP;
use outcore_ops::scalar::Choice;
use outcore_ops::{Error, ExpertLayer, Host, Matrix, MatrixId, Misses, Path, Place, Router, Value};

use super::Step;
use crate::kernels::{Form, Workspace};
use crate::matmul::{MatMulPart, multiply};
use crate::pool::Pool;
use crate::schedule::{FusedOp, RowJob};

impl Step<'_> {
    /// Tells the host of the routings that a fused op has made, if experts may move.
    pub fn report_routings(&self, fused_op: &FusedOp, host: &mut dyn Host) {
        let placement = &self.compiled.placement;
        let FusedOp::Rows { jobs, .. } = fused_op else { return };
        for job in jobs.iter().filter(|_| placement.misses != Misses::None) {
            let RowJob::Compute(value) = *job else { continue };
            let Some(index) = self.compiled.layers.iter().position(|layer| layer.routing == value) else { continue };
            host.load_routed_experts(index, self.choices(&self.compiled.layers[index]));
            let guesses = placement.experts_on_disk && self.tokens() <= Router::GUESSED_TOKENS;
            if let Some(Router { input, .. }) = self.graph.router(value).filter(|_| guesses) {
                let grid = self.slabs.grid(self.place(input), 1, self.tokens() * self.graph.shape(input).width);
                // SAFETY: no fused op is running.
                host.look_ahead(unsafe { grid.row(0) });
            }
        }
    }

    /// The routing must have been made.
    fn choices(&self, layer: &ExpertLayer) -> &[Choice] {
        let grid = self.slabs.grid(self.place(layer.routing), 1, self.tokens() * layer.used);
        // SAFETY: an earlier fused op wrote the routing.
        unsafe { grid.row(0) }
    }

    pub(super) fn matmul(
        &self,
        input: Value,
        routing: Option<Value>,
        outputs: &[(MatrixId, Value)],
        pool: &mut Pool<Workspace>,
        host: &mut dyn Host,
    ) -> Result<(), Error> {
        let input_rows = self.count(self.graph.shape(input).rows);
        let placement = &self.compiled.placement;
        if input_rows == 0 {
            return Ok(());
        }
        let layer = self.compiled.layers.iter().find(|layer| Some(layer.routing) == routing);
        let experts = match layer {
            Some(layer) => self.choices(layer).iter().map(|it| layer.experts.start + it.expert as usize).collect(),
            None => vec![0; input_rows],
        };
        for &(id, _) in outputs {
            if placement.matrices[id.0].iter().any(|run| run.path == Path::Disk) {
                host.read_rows(id)?;
            }
        }

        // Slots go in order of expert, so that weights are unpacked once for all that use them.
        let mut rows: Vec<usize> = (0..experts.len()).collect();
        rows.sort_by_key(|&row| experts[row]);
        let gather = |&(matrix, _): &(MatrixId, Value)| {
            let Matrix { kind, columns, groups, .. } = self.graph.matrices[matrix.0];
            let grid = self.encoded(input, Form::of(kind));
            let bytes = Form::of(kind).map_or(grid.width(), |form| self.kernels.encoded_bytes(form, groups * columns));
            // SAFETY: an earlier fused op wrote the input.
            rows.iter().map(|row| unsafe { grid.read(row / (rows.len() / input_rows), 0..bytes) }).collect()
        };
        let inputs: Vec<Vec<&[u8]>> = outputs.iter().map(gather).collect();

        // The experts that are present go first, while the others arrive from disk.
        let is_arriving: Vec<bool> = experts.iter().map(|&it| layer.is_some() && host.is_arriving(it)).collect();
        for takes_arriving in [false, true].into_iter().filter(|kind| is_arriving.contains(kind)) {
            if takes_arriving {
                host.await_experts()?;
            }
            let mut parts = Vec::new();
            for (&(id, output), mut inputs) in outputs.iter().zip(inputs.iter().map(Vec::as_slice)) {
                let matrix = &self.graph.matrices[id.0];
                let output = self.value(output);
                for rows in rows.chunk_by(|&a, &b| experts[a] == experts[b]) {
                    let inputs = inputs.split_off(..rows.len()).expect("each row has an input");
                    if is_arriving[rows[0]] != takes_arriving {
                        continue;
                    }
                    let mut add_part = |first_strip: usize, strips: usize, place: Place| {
                        // SAFETY: nothing writes weights that a fused op is using.
                        let weights = unsafe { self.slabs.grid(place, 1, strips * matrix.strip_bytes()).row(0) };
                        let first_column = first_strip * STRIP;
                        parts.push(MatMulPart { matrix, first_strip, weights, inputs, rows, output, first_column });
                    };
                    placement.matrices[id.0]
                        .iter()
                        .for_each(|run| add_part(run.strips.start, run.strips.len(), run.place));
                    if let Some(offset) = layer.and_then(|layer| layer.offset(id)) {
                        let expert = host.expert_table().places[experts[rows[0]]].expect("a chosen expert has a place");
                        add_part(0, matrix.strips(), expert.after(offset));
                    }
                }
            }
            // SAFETY: runs and slots each have their own part of an output.
            unsafe { multiply(self.kernels, pool, &parts) };
        }
        Ok(())
    }
}
