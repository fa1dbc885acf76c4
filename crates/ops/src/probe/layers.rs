//! The layers of a probe.

use outcore_formats::BlockType;

use super::Probe;
use crate::layout::BLOCK;
use crate::packing::Packing;
use crate::{Activation, Graph, Heads, Matrix, Norm, QueryGain, Rope, RopeId, RoutingInputs, Value, Vector, VectorId};

pub(super) struct Builder<'a> {
    pub probe: &'a Probe,
    pub graph: Graph,
}

impl Builder<'_> {
    /// A probe seeds all its vectors.
    pub fn vector(&mut self, length: usize) -> VectorId {
        self.graph.vector(Vector::ones(length))
    }

    pub fn extra(&mut self, length: usize) -> Option<VectorId> {
        self.probe.extras.then(|| self.vector(length))
    }

    pub fn norm(&mut self, length: usize) -> Norm {
        Norm { weight: self.vector(length), epsilon: 1e-5, gain: 0.9 }
    }

    pub fn normed(&mut self, x: Value) -> Value {
        let norm = self.norm(self.probe.width);
        self.graph.norm(x, norm)
    }

    fn stack(&self, routing: Option<Value>) -> usize {
        routing.and(self.probe.experts).map_or(1, |(count, _)| count)
    }

    fn matrix(&self, kind: BlockType, columns: usize, rows: usize) -> Matrix {
        // Room for over a quarter of the weights: about a tenth are exceptions.
        let packing = (self.probe.packed && Packing::suits(kind)).then_some(Packing { exceptions: 2 * columns + 32 });
        Matrix { packing, ..Matrix::unnamed(kind, columns, rows) }
    }

    pub fn matmul(&mut self, kind: BlockType, x: Value, rows: usize, routing: Option<Value>) -> Value {
        let matrix = Matrix { stack: self.stack(routing), ..self.matrix(kind, self.graph.shape(x).width, rows) };
        let matrix = self.graph.matrix(matrix);
        self.graph.matmul(x, matrix, routing)
    }

    /// A group's rows fill more than the largest tile, and no whole number of any.
    pub fn grouped(&mut self, kind: BlockType, x: Value, columns: usize) -> Value {
        let groups = 4;
        let input = self.normed(x);
        let parts = self.matmul(BlockType::F32, input, groups * columns, None);
        let matrix = self.graph.matrix(self.matrix(kind, columns, groups * 136).grouped(groups));
        let result = self.graph.matmul(parts, matrix, None);
        let delta = self.matmul(BlockType::F32, result, self.probe.width, None);
        self.graph.add(x, delta)
    }

    pub fn block_ops(&mut self, x: Value) -> Value {
        let selected = self.graph.select_rows(x);
        let own_weights = self.matmul(BlockType::F32, selected, 3 * self.probe.width / 8, None);
        let weights = self.vector(3 * self.probe.width);
        let convolved = self.graph.convolve_outputs(selected, own_weights, weights);
        let rows = self.normed(convolved);
        let placed = self.graph.place_rows(x, rows);
        let part = self.graph.slice(x, 0..BLOCK);
        let both = self.graph.concat(part, placed);
        self.matmul(BlockType::F32, both, self.probe.width, None)
    }

    fn biased(&mut self, x: Value, routing: Option<Value>) -> Value {
        let bias = self.extra(self.stack(routing) * self.graph.shape(x).width);
        bias.map_or(x, |bias| self.graph.bias(x, bias, routing))
    }

    fn rope(&mut self, turned: usize, base: f32) -> RopeId {
        let frequencies = (0..turned / 2).map(|pair| libm::powf(base, -2.0 * pair as f32 / turned as f32)).collect();
        let query_gain = self.probe.extras.then_some(QueryGain { strength: 0.1, period: 8 });
        self.graph.rope(Rope { pairing: self.probe.pairing, frequencies, magnitude: 1.0, lag: 0, query_gain })
    }

    pub fn latent_attention(&mut self, kind: BlockType, x: Value, latent: usize) -> Value {
        let Probe { query_heads: queries, head_size: size, width, .. } = *self.probe;
        let rotary = size - latent;
        let input = self.normed(x);
        let [query, key] =
            [queries, 1].map(|heads| [latent, rotary].map(|part| self.matmul(kind, input, heads * part, None)));
        let heads = Heads::over_latent(queries, latent, rotary, self.rope(rotary, 1e4), 2.0 / (size as f32).sqrt());
        let attended = self.graph.attend_latent(query, key, heads);
        let delta = self.matmul(kind, attended, width, None);
        self.graph.add(x, delta)
    }

    /// Returns the next state, and the attention's own result.
    pub fn attention(
        &mut self,
        kind: BlockType,
        x: Value,
        size: usize,
        window: Option<usize>,
        earlier: Option<Value>,
    ) -> (Value, Value) {
        let Probe { query_heads: queries, kv_heads: kv, head_norms, extras, width, .. } = *self.probe;
        let input = self.normed(x);
        let query = self.matmul(kind, input, queries * size, None);
        let appended = earlier.is_none().then(|| [(); 2].map(|()| self.matmul(kind, input, kv * size, None)));
        let query = self.biased(query, None);
        let norms = [head_norms, head_norms, extras].map(|wanted| wanted.then(|| self.norm(size)));
        let turned = if extras { (size / 2).next_multiple_of(16) } else { size };
        let rope = self.rope(turned, window.map_or(1e4, |_| 300.0));
        let scale = 2.0 / (size as f32).sqrt();
        let sinks = self.extra(queries);
        let heads = Heads { queries, kv, size, latent: None, norms, rope, scale, window, sinks };
        let attended = match appended {
            Some(appended) => self.graph.attend(query, appended, heads),
            None => self.graph.attend_again(query, earlier.expect("it has no KV of its own"), heads),
        };
        let gates = self.probe.head_gates.then(|| self.matmul(kind, input, queries, None));
        let gated = gates.map_or(attended, |gates| self.graph.glu(gates, attended, Activation::Softplus));
        let delta = self.matmul(kind, gated, width, None);
        (self.graph.add(x, delta), attended)
    }

    pub fn feed_forward(&mut self, kind: BlockType, x: Value) -> Value {
        let &Probe { width, experts, activation, extras, .. } = self.probe;
        let input = self.normed(x);
        let whole_gate = extras.then(|| self.matmul(BlockType::F32, input, 1, None));
        let routing = experts.map(|(count, used)| {
            let logits = self.matmul(BlockType::F32, input, count, None);
            let bias = self.extra(count);
            let selection_bias = self.probe.selection_bias.then(|| self.vector(count));
            let given = self.probe.given_experts.then(|| {
                let numbers = self.graph.slice(Graph::INPUT, 0..used.next_multiple_of(4));
                self.graph.add_scaled(numbers, numbers, count as f32, 1.0)
            });
            self.graph.route(logits, used, self.probe.routing, RoutingInputs { bias, selection_bias, given })
        });
        let hidden = self.probe.hidden.unwrap_or(width);
        let gate = self.matmul(kind, input, hidden, routing);
        let up = if activation == Activation::Relu { gate } else { self.matmul(kind, input, hidden, routing) };
        let gate = self.biased(gate, routing);
        let gated = self.graph.glu(gate, up, activation);
        let mut delta = self.matmul(kind, gated, width, routing);
        if let Some(routing) = routing {
            let scales = self.extra(self.stack(Some(routing)));
            delta = self.graph.moe_combine(delta, routing, scales);
        }
        let delta = whole_gate.map_or(delta, |gate| self.graph.glu(gate, delta, Activation::Sigmoid));
        self.graph.add_scaled(x, delta, 0.7, if extras { 0.8 } else { 1.0 })
    }
}
