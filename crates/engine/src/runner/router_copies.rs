//! The host's copies of a model's routers, which guess later layers' choices from an earlier router's input.
//!
//! A guess needs no exact bits, so the copies are Q8_0, and the CPU applies them while the back end is busy or waits.

use std::sync::OnceLock;

use outcore_cpu::{Cpu, CpuShare};
use outcore_formats::quantize;
use outcore_ops::layout::{STRIP, repack};
use outcore_ops::scalar::{self, Choice};
use outcore_ops::{
    Error, ExpertLayer, Graph, MatrixId, MatrixStrips, Op, Router, RoutingInputs, RoutingRule, RowTask, Value,
};

use crate::model::Model;
use crate::runtime::{DISK_QUEUE, IoPool};

struct RouterCopy {
    matrix: MatrixId,
    strips: Vec<u8>,
    used: usize,
    rule: RoutingRule,
    bias: Option<Vec<f32>>,
    selection_bias: Option<Vec<f32>>,
}

impl RouterCopy {
    fn read(model: &Model, routing: Value, router: Router) -> Result<Self, Error> {
        let Op::Route { used, rule, inputs, .. } = model.graph.ops[routing.0] else { unreachable!("it is a routing") };
        let copy = router.copy(&model.graph);
        let tensor = model.rows_of(&copy);
        let mut strips = vec![0; copy.bytes()];
        for (index, strip) in strips.chunks_exact_mut(copy.strip_bytes()).enumerate() {
            let rows = index * STRIP..copy.rows.min((index + 1) * STRIP);
            let mut values = vec![0.0; rows.len() * copy.columns];
            let mut blocks = vec![0; copy.kind.bytes(values.len())];
            model.file.read_f32(&tensor, rows, &mut values)?;
            quantize(copy.kind, &values, &mut blocks);
            repack(copy.kind, copy.columns, &blocks, strip);
        }
        let [bias, selection_bias] =
            [inputs.bias, inputs.selection_bias].map(|vector| vector.map(|vector| model.vector(vector)).transpose());
        Ok(Self { matrix: router.matrix, strips, used, rule, bias: bias?, selection_bias: selection_bias? })
    }
}

pub(super) struct RouterCopies {
    /// The model's graph, with the copies in place of its routers.
    graph: Graph,
    /// For each layer of experts.
    copies: Vec<OnceLock<RouterCopy>>,
    cpu: CpuShare,
}

impl RouterCopies {
    /// Copies as many routers as `room` holds, from the last layer's back. No layer comes before the first, to guess it.
    pub fn read(model: &Model, layers: &[ExpertLayer], room: usize, cpu: Cpu, io_pool: &IoPool) -> Result<Self, Error> {
        let mut graph = Graph::clone(&model.graph);
        let copies: Vec<OnceLock<RouterCopy>> = layers.iter().map(|_| OnceLock::new()).collect();
        let mut tasks = Vec::new();
        let mut bytes = 0;
        for (layer, copy) in layers.iter().zip(&copies).skip(1).rev() {
            let Some(router) = graph.router(layer.routing) else { continue };
            bytes += router.copy_bytes(&graph);
            if bytes <= room {
                graph.matrices[router.matrix.0] = router.copy(&graph);
                tasks.push((layer.routing, router, copy));
            }
        }
        let read = |(routing, router, copy): (Value, Router, &OnceLock<RouterCopy>)| {
            RouterCopy::read(model, routing, router).map(|read| _ = copy.set(read))
        };
        io_pool.share(DISK_QUEUE, tasks.into_iter(), read, &mut || Ok(()))?;
        Ok(Self { graph, copies, cpu: CpuShare::new(cpu) })
    }

    /// Whether a layer has a copy that takes rows of this width.
    pub fn can_guess(&self, layer: usize, width: usize) -> bool {
        self.copies[layer].get().is_some_and(|copy| self.graph.matrices[copy.matrix.0].columns == width)
    }

    /// The choices of each of these layers, if `input` were its router's.
    pub fn guess(&mut self, layers: &[usize], input: &[f32]) -> Vec<Vec<Choice>> {
        let copies = layers.iter().map(|&layer| self.copies[layer].get().expect("the layer can be guessed"));
        let strips =
            copies.clone().map(|copy| MatrixStrips { id: copy.matrix, first: 0, weights: &copy.strips }).collect();
        let mut logits = self.cpu.compute_rows(&self.graph, RowTask { input, strips });
        let route = |copy: &RouterCopy| {
            let matrix = &self.graph.matrices[copy.matrix.0];
            let mut choices = vec![Choice { expert: 0, weight: 0.0 }; input.len() / matrix.columns * copy.used];
            for of_token in choices.chunks_exact_mut(copy.used) {
                let row = logits.split_off(..matrix.strips() * STRIP).expect("each token has a row");
                let (bias, selection_bias) = (copy.bias.as_deref(), copy.selection_bias.as_deref());
                let inputs = RoutingInputs { bias, selection_bias, given: None };
                scalar::route(&row[..matrix.rows], copy.rule, inputs, of_token);
            }
            choices
        };
        copies.map(route).collect()
    }
}
