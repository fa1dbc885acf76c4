//! Gated feed-forward networks, alone or as experts. Their inputs have been normalized.

use outcore_ops::{Activation, Graph, Value, Vector};

use super::{Linear, matmul_all};
use crate::Error;
use crate::source::{ANY, Source};

/// `down(activation(gate(x)) * up(x))`.
pub(crate) struct Gated {
    /// The gate, and up.
    pub inputs: [Linear; 2],
    pub down: Linear,
    activation: Activation,
}

impl Gated {
    pub fn dense(layer: &Source<'_>, activation: Activation) -> Result<Self, Error> {
        Self::load(layer, "", "feed_forward_length", 1, activation)
    }

    /// `hidden_key` is the setting that has the width inside.
    pub fn load(
        layer: &Source<'_>,
        suffix: &str,
        hidden_key: &str,
        stack: usize,
        activation: Activation,
    ) -> Result<Self, Error> {
        let width = layer.width()?;
        let hidden = layer.count(hidden_key, ANY)?;
        let [both, gate, up, down] = ["gate_up", "gate", "up", "down"].map(|name| format!("ffn_{name}{suffix}"));
        let inputs = Linear::split(layer, &both, [(&gate, hidden), (&up, hidden)], [width, stack])?;
        Ok(Self { inputs, down: Linear::stack(layer, &down, hidden, width, stack)?, activation })
    }

    pub fn apply(self, graph: &mut Graph, x: Value, routing: Option<Value>) -> Value {
        let inputs = matmul_all(graph, self.inputs.into(), x, routing);
        let hidden = graph.glu(inputs[0], inputs[1], self.activation);
        matmul_all(graph, vec![self.down], hidden, routing)[0]
    }
}

/// Each token goes through its best few experts, which are summed by the softmax of their scores.
pub(crate) struct Experts {
    pub router: Linear,
    pub choice: Choice,
}

/// All of [`Experts`] that follows the router.
pub(crate) struct Choice {
    bias: Option<Vector>,
    used: usize,
    gated: Gated,
    scales: Option<Vector>,
}

impl Experts {
    pub fn load(layer: &Source<'_>, activation: Activation) -> Result<Self, Error> {
        let width = layer.width()?;
        let experts = layer.count("expert_count", 1..=Graph::MAX_EXPERTS)?;
        let own_key =
            Some("expert_feed_forward_length").filter(|key| layer.file.settings().get(&layer.key(key)).is_some());
        let vector = |name| layer.has(name).then(|| layer.vector(name, experts)).transpose();
        let choice = Choice {
            bias: vector("ffn_gate_inp.bias")?,
            used: layer.count("expert_used_count", 1..=experts.min(Graph::MAX_USED))?,
            gated: Gated::load(layer, "_exps", own_key.unwrap_or("feed_forward_length"), experts, activation)?,
            scales: vector("ffn_down_exps.scale")?,
        };
        Ok(Self { router: Linear { matrix: layer.matrix("ffn_gate_inp", width, experts)?, bias: None }, choice })
    }

    /// The router reads `scored`, and the experts `x`.
    pub fn apply(self, graph: &mut Graph, scored: Value, x: Value) -> Value {
        let scores = self.router.apply(graph, scored);
        self.choice.apply(graph, scores, x, |_| ()).0
    }

    /// Experts where the layer has them, and otherwise its dense network.
    pub fn or_dense(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
        Ok(match layer.has("ffn_gate_inp") {
            true => Self::load(layer, Activation::Silu)?.apply(graph, x, x),
            false => Gated::dense(layer, Activation::Silu)?.apply(graph, x, None),
        })
    }
}

impl Choice {
    /// `beside` adds operations on rows, which can then run beside the experts' first matrices.
    pub fn apply<T>(
        self,
        graph: &mut Graph,
        scores: Value,
        x: Value,
        beside: impl FnOnce(&mut Graph) -> T,
    ) -> (Value, T) {
        let [bias, scales] = [self.bias, self.scales].map(|vector| vector.map(|vector| graph.vector(vector)));
        let routing = graph.route(scores, bias, self.used);
        let other = beside(graph);
        let slots = self.gated.apply(graph, x, Some(routing));
        (graph.moe_combine(slots, routing, scales), other)
    }
}
