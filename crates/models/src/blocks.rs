//! The parts that architectures share. Attention and the feed-forward blocks each begin with their own norm.

use outcore_ops::{Embedding, Graph, Heads, Matrix, Norm, Pairing, Value, Vector};

use crate::source::{ANY, Source};
use crate::{Error, rope};

const EMBEDDING: &str = "token_embd";

/// A graph that has only its input: the tokens' embeddings.
pub(crate) fn start(model: &Source<'_>, pairing: Pairing) -> Result<Graph, Error> {
    let (width, vocabulary) = (model.width()?, vocabulary(model)?);
    let name = model.shaped(EMBEDDING, [width, vocabulary, 1])?.name.clone();
    let embedding = Embedding { name, width, vocabulary, scale: 1.0 };
    Ok(Graph::new(embedding, rope::load(model, pairing)?, model.count("context_length", ANY)?))
}

fn vocabulary(model: &Source<'_>) -> Result<usize, Error> {
    Ok(model.optional_count("vocab_size", ANY)?.unwrap_or(model.tensor(EMBEDDING)?.rows))
}

pub(crate) fn head_size(model: &Source<'_>) -> Result<usize, Error> {
    let share = model.width()? / model.count("attention.head_count", ANY)?;
    let size = model.optional_count("attention.key_length", ANY)?.unwrap_or(share);
    let value_size = model.optional_count("attention.value_length", ANY)?.unwrap_or(size);
    if value_size != size {
        return Err(Error::Unsupported(format!("keys of {size} values a head, and values of {value_size}")));
    }
    if !size.is_multiple_of(16) || !(1..=Heads::MAX_SIZE).contains(&size) {
        return Err(Error::Unsupported(format!("heads of {size} (not a multiple of 16 up to {})", Heads::MAX_SIZE)));
    }
    Ok(size)
}

fn project(graph: &mut Graph, matrix: Matrix, x: Value) -> Value {
    let matrix = graph.matrix(matrix);
    graph.project(x, matrix)
}

struct RmsNorm {
    weight: Vector,
    epsilon: f32,
    gain: f32,
}

impl RmsNorm {
    fn load(source: &Source<'_>, name: &str, width: usize) -> Result<Self, Error> {
        let epsilon = source.factor("attention.layer_norm_rms_epsilon")?;
        Ok(Self { weight: source.vector(name, width)?, epsilon, gain: 1.0 })
    }

    fn register(self, graph: &mut Graph) -> Norm {
        Norm { weight: graph.vector(self.weight), epsilon: self.epsilon, gain: self.gain }
    }

    fn apply(self, graph: &mut Graph, x: Value) -> Value {
        let norm = self.register(graph);
        graph.norm(x, norm)
    }
}

/// Causal attention with grouped queries and RoPE.
pub(crate) struct Attention {
    norm: RmsNorm,
    /// To queries, keys and values.
    inputs: [Matrix; 3],
    output: Matrix,
    heads: Heads,
    /// Of each query head, and of each key head.
    head_norms: Option<(RmsNorm, RmsNorm)>,
}

impl Attention {
    pub fn load(layer: &Source<'_>) -> Result<Self, Error> {
        let (width, size) = (layer.width()?, head_size(layer)?);
        let queries = layer.count("attention.head_count", ANY)?;
        let kv = layer.optional_count("attention.head_count_kv", ANY)?.unwrap_or(queries);
        if !queries.is_multiple_of(kv) {
            return Err(Error::Inconsistent(format!("{queries} query heads cannot share {kv} key heads evenly")));
        }
        let input = |name, heads| layer.matrix(name, width, heads * size);
        Ok(Self {
            norm: RmsNorm::load(layer, "attn_norm", width)?,
            inputs: [input("attn_q", queries)?, input("attn_k", kv)?, input("attn_v", kv)?],
            output: layer.matrix("attn_output", queries * size, width)?,
            heads: Heads { queries, kv, size, query_norm: None, key_norm: None, scale: 1.0 / (size as f32).sqrt() },
            head_norms: None,
        })
    }

    pub fn with_head_norms(self, layer: &Source<'_>) -> Result<Self, Error> {
        let norm = |name| RmsNorm::load(layer, name, self.heads.size);
        Ok(Self { head_norms: Some((norm("attn_q_norm")?, norm("attn_k_norm")?)), ..self })
    }

    /// Multiplies the scores by `scale`, if given, instead of dividing them by the root of the head size.
    pub fn with_scale(mut self, scale: Option<f32>) -> Self {
        self.heads.scale = scale.unwrap_or(self.heads.scale);
        self
    }

    pub fn apply(self, graph: &mut Graph, x: Value) -> Value {
        let x = self.norm.apply(graph, x);
        let [query, key, value] = self.inputs.map(|matrix| project(graph, matrix, x));
        let (query_norm, key_norm) = self.head_norms.map(|(q, k)| (q.register(graph), k.register(graph))).unzip();
        let attended = graph.attend(query, key, value, Heads { query_norm, key_norm, ..self.heads });
        project(graph, self.output, attended)
    }
}

/// `down(silu(gate(x)) * up(x))`, alone or as a stack of experts.
struct Gated {
    gate: Matrix,
    up: Matrix,
    down: Matrix,
}

impl Gated {
    fn load(layer: &Source<'_>, suffix: &str, hidden_key: &str, stack: usize) -> Result<Self, Error> {
        let (width, hidden) = (layer.width()?, layer.count(hidden_key, ANY)?);
        let matrix = |name, inputs, outputs| layer.stack(&format!("ffn_{name}{suffix}"), inputs, outputs, stack);
        Ok(Self {
            gate: matrix("gate", width, hidden)?,
            up: matrix("up", width, hidden)?,
            down: matrix("down", hidden, width)?,
        })
    }

    fn apply(self, graph: &mut Graph, x: Value, project: impl Fn(&mut Graph, Matrix, Value) -> Value) -> Value {
        let (gate, up) = (project(graph, self.gate, x), project(graph, self.up, x));
        let hidden = graph.gate(gate, up);
        project(graph, self.down, hidden)
    }
}

pub(crate) struct FeedForward {
    norm: RmsNorm,
    gated: Gated,
}

impl FeedForward {
    pub fn load(layer: &Source<'_>) -> Result<Self, Error> {
        if layer.has("ffn_gate_inp") {
            return Err(Error::Unsupported(format!("experts in the architecture {}", layer.architecture)));
        }
        let norm = RmsNorm::load(layer, "ffn_norm", layer.width()?)?;
        Ok(Self { norm, gated: Gated::load(layer, "", "feed_forward_length", 1)? })
    }

    pub fn apply(self, graph: &mut Graph, x: Value) -> Value {
        let x = self.norm.apply(graph, x);
        self.gated.apply(graph, x, project)
    }
}

/// Each token goes through its best few experts, which are summed by the softmax of their scores.
pub(crate) struct Experts {
    norm: RmsNorm,
    router: Matrix,
    used: usize,
    gated: Gated,
}

impl Experts {
    /// `hidden_key` is the setting that has the width inside one expert.
    pub fn load(layer: &Source<'_>, hidden_key: &str) -> Result<Self, Error> {
        let (width, experts) = (layer.width()?, layer.count("expert_count", 1..=Graph::MAX_EXPERTS)?);
        Ok(Self {
            norm: RmsNorm::load(layer, "ffn_norm", width)?,
            router: layer.matrix("ffn_gate_inp", width, experts)?,
            used: layer.count("expert_used_count", 1..=experts.min(Graph::MAX_USED))?,
            gated: Gated::load(layer, "_exps", hidden_key, experts)?,
        })
    }

    pub fn apply(self, graph: &mut Graph, x: Value) -> Value {
        let x = self.norm.apply(graph, x);
        let scores = project(graph, self.router, x);
        let routing = graph.route(scores, self.used);
        let slots = self.gated.apply(graph, x, |graph, matrix, x| {
            let matrix = graph.matrix(matrix);
            graph.project_experts(x, matrix, routing)
        });
        graph.mix(slots, routing)
    }
}

/// From the last layer's state to the logits.
pub(crate) struct Output {
    norm: RmsNorm,
    matrix: Matrix,
}

impl Output {
    pub fn load(model: &Source<'_>) -> Result<Self, Error> {
        let width = model.width()?;
        let name = if model.has("output") { "output" } else { EMBEDDING };
        Ok(Self {
            norm: RmsNorm::load(model, "output_norm", width)?,
            matrix: model.matrix(name, width, vocabulary(model)?)?,
        })
    }

    /// Multiplies the logits. The matrix is linear, so the norm before it does this for nothing.
    pub fn with_gain(mut self, gain: f32) -> Self {
        self.norm.gain = gain;
        self
    }

    pub fn finish(self, mut graph: Graph, x: Value) -> Graph {
        let wanted = graph.pick(x);
        let x = self.norm.apply(&mut graph, wanted);
        project(&mut graph, self.matrix, x);
        graph
    }
}
