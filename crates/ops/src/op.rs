//! The operations of a graph, and their settings.

use crate::page::{HeadFormat, KvType};
use crate::{
    Convolution, Indexer, LineCache, MatrixId, Pooling, Recurrence, RopeId, RoutingInputs, RoutingRule, Shortlist,
    SparseAttention, StreamOp, Value, VectorId,
};

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + width / 2`.
    Halves,
}

/// Rotary positions, over the first [`Self::width`] values of each head.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub pairing: Pairing,
    /// Radians a position, for each pair of a head.
    pub frequencies: Vec<f32>,
    /// Multiplies each cosine and sine.
    pub magnitude: f32,
    /// A token turns as the position so many before its own would, as one that stands for a group of positions does.
    pub lag: usize,
    /// With this, queries have cosines and sines of their own.
    pub query_gain: Option<QueryGain>,
}

/// Multiplies what a query rotates by `1 + strength * ln(1 + position / period)`, with the quotient rounded down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGain {
    pub strength: f32,
    pub period: usize,
}

impl Rope {
    /// Writes the cosine and then the sine of each pair at `position`, and after them any that queries have.
    pub fn rotations(&self, position: usize, out: &mut [f32]) {
        for (pair, frequency) in out.chunks_exact_mut(2).zip(&self.frequencies) {
            let (sin, cos) = libm::sincosf(position.saturating_sub(self.lag) as f32 * frequency);
            pair.copy_from_slice(&[cos * self.magnitude, sin * self.magnitude]);
        }
        if let Some(QueryGain { strength, period }) = self.query_gain {
            let gain = 1.0 + strength * libm::logf((1 + position / period) as f32);
            let (keys, queries) = out.split_at_mut(self.width());
            queries.iter_mut().zip(keys).for_each(|(query, key)| *query = *key * gain);
        }
    }

    /// The floats that [`Self::rotations`] writes.
    pub fn floats(&self) -> usize {
        self.width() * (1 + usize::from(self.query_gain.is_some()))
    }

    /// The values of a head that rotate.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

/// A root-mean-square norm, times `weight` and `gain`, over at most [`Norm::MAX_WIDTH`] values.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: VectorId,
    pub epsilon: f32,
    pub gain: f32,
}

impl Norm {
    pub const MAX_WIDTH: usize = 32768;
}

/// What an [`Op::Norm`] takes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NormForm {
    /// The equal parts of a row that are normalized apart. They share the weights, unless there are enough for all.
    pub groups: usize,
    /// Whether the mean is subtracted first, as in a layer norm.
    pub centers: bool,
}

impl NormForm {
    pub const WHOLE_ROW: Self = Self { groups: 1, centers: false };
}

/// How one attention layer is split into heads, and what is done to them before they meet.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// A multiple of `kv`: query head `h` reads KV head `h / (queries / kv)`.
    pub queries: usize,
    pub kv: usize,
    /// Of a query and of a key: a multiple of 16, and at most [`Heads::MAX_SIZE`] beside a latent's rotary part.
    pub size: usize,
    /// In latent attention, so many of a key's first values are the value too, and RoPE turns all the rest. All of a
    /// graph's layers have a latent, or none does.
    pub latent: Option<usize>,
    /// The norms of each query, key and value head, before any is rotated.
    pub norms: [Option<Norm>; 3],
    pub rope: RopeId,
    /// Multiplies each score.
    pub scale: f32,
    /// How many positions a query sees, with its own: at least [`Heads::LEAST_WINDOW`], and the same in a whole graph.
    pub window: Option<usize>,
    /// For each query head, one more score, whose value is zero.
    pub sinks: Option<VectorId>,
}

impl Heads {
    pub const MAX_SIZE: usize = 512;
    /// The most values that follow a latent, which has at least as many, and so the most of any key.
    pub const MAX_ROTARY: usize = 128;
    pub const MAX_KEY_SIZE: usize = Self::MAX_SIZE + Self::MAX_ROTARY;
    /// A window starts in a page that is full, so that the positions which it hides are numbers.
    pub const LEAST_WINDOW: usize = 17;

    /// The heads of latent attention, which all read one KV head and have no norms.
    pub fn over_latent(queries: usize, latent: usize, rotary: usize, rope: RopeId, scale: f32) -> Self {
        let size = latent + rotary;
        Self { queries, kv: 1, size, latent: Some(latent), norms: [None; 3], rope, scale, window: None, sinks: None }
    }

    /// Of a value, and so of a head's result.
    pub fn value_size(&self) -> usize {
        self.latent.unwrap_or(self.size)
    }
}

/// Rotates queries and keys, appends keys and values to the KV cache, and attends over it: causally, unless a
/// [`crate::Mask`] says otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub query: Value,
    /// With a latent, `query` has only each head's first values, and this has the rest.
    pub rotary_query: Option<Value>,
    /// The keys and the values to append, unless the KV is an earlier layer's; or the latent and the rest of its key.
    pub appended: Option<[Value; 2]>,
    /// The result of the layer that appends.
    pub owner: Value,
    pub heads: Heads,
    /// With a sliding window: which of the [`crate::State::rings`] has its pages.
    pub ring: Option<usize>,
    /// Where this layer's part of a page starts, in bytes.
    pub offset: usize,
    /// The types of its keys and of its values.
    pub types: [KvType; 2],
}

impl Attention {
    pub fn format(&self) -> HeadFormat {
        HeadFormat { size: self.heads.size, latent: self.heads.latent, types: self.types }
    }

    /// The length of this layer's part of a page.
    pub fn bytes(&self) -> usize {
        self.heads.kv * self.format().bytes()
    }
}

/// How a GLU combines its gate with `up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`, and so on.
    Silu,
    /// In its form with tanh.
    Gelu,
    Sigmoid,
    Identity,
    /// `gate * sigmoid(1.702 * gate) * (up + 1)`, with `gate` at most 7 and `up` within ±7.
    ClampedSilu,
    /// With one value as both the gate and `up`, this is the squared ReLU.
    Relu,
    Softplus,
    /// `silu(gate) * up`, with `gate` at most this positive limit and `up` within ± the limit.
    LimitedSilu(f32),
}

impl Activation {
    /// The kernels' id for it.
    pub fn id(self) -> usize {
        match self {
            Self::Silu => 0,
            Self::Gelu => 1,
            Self::Sigmoid => 2,
            Self::Identity => 3,
            Self::ClampedSilu => 4,
            Self::Relu => 5,
            Self::Softplus => 6,
            Self::LimitedSilu(_) => 7,
        }
    }

    pub fn limit(self) -> Option<f32> {
        if let Self::LimitedSilu(limit) = self { Some(limit) } else { None }
    }
}

/// Operation `i` of a graph writes `Value(i)`.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// The embeddings, from [`crate::Inputs`].
    Input,
    /// Keeps the columns from `start` on.
    Slice {
        input: Value,
        start: usize,
    },
    Norm {
        input: Value,
        norm: Norm,
        form: NormForm,
    },
    /// Turns each head of `size` values, from its value `start` on.
    Rotate {
        input: Value,
        rope: RopeId,
        size: usize,
        start: usize,
    },
    /// An operation on `count` residual streams.
    Streams {
        op: StreamOp,
        count: usize,
    },
    Convolve(Convolution),
    Pool(Pooling),
    CacheLines(LineCache),
    Index(Indexer),
    AttendSparse(SparseAttention),
    /// With a routing, each slot goes through its expert's matrix, from its own row of `input` or from its token's.
    MatMul {
        input: Value,
        matrix: MatrixId,
        routing: Option<Value>,
    },
    /// With a routing, `bias` has a row for each expert.
    Bias {
        input: Value,
        bias: VectorId,
        routing: Option<Value>,
    },
    Attend(Attention),
    Recur(Recurrence),
    /// Each column of a narrower `gate` serves an equal run of `up`'s, such as a head.
    Glu {
        gate: Value,
        up: Value,
        activation: Activation,
    },
    /// Chooses each token's best experts. A slot's row is the expert's index, as bits, and its weight.
    Route {
        logits: Value,
        used: usize,
        rule: RoutingRule,
        inputs: RoutingInputs<VectorId, Value>,
    },
    /// Sums each token's slots by their weights, times their experts' `scales`.
    MoeCombine {
        input: Value,
        routing: Value,
        scales: Option<VectorId>,
    },
    /// `(base + delta * scale) * gain`.
    Add {
        base: Value,
        delta: Value,
        scale: f32,
        gain: f32,
    },
    /// `limit * tanh(input / limit)`.
    Cap {
        input: Value,
        limit: f32,
    },
    /// Keeps the rows of the tokens whose logits are wanted.
    SelectRows {
        input: Value,
    },
    /// `base`, but that the tokens whose logits are wanted have their `rows`.
    PlaceRows {
        base: Value,
        rows: Value,
    },
    /// Convolves each column over a run's outputs. For each tap, `weights` has one for each column, and a row of
    /// `own_weights` has one for each equal group of columns, which is added to those. Tap 0 takes the row itself.
    ConvolveOutputs {
        input: Value,
        own_weights: Value,
        weights: VectorId,
    },
    /// Two values side by side.
    Concat {
        left: Value,
        right: Value,
    },
    Shortlist(Shortlist),
    /// Gives a value to the graph on another card, through [`crate::Host::send`]. It has no result.
    Send {
        input: Value,
        peer: usize,
    },
    /// Takes the next value that such a graph sends.
    Receive {
        peer: usize,
    },
}

impl Op {
    /// The values that this operation reads.
    pub fn inputs(&self) -> Vec<Value> {
        { *self }.inputs_mut().into_iter().map(|input| *input).collect()
    }

    /// Whether it mixes positions as a layer of attention does.
    pub fn starts_layer(&self) -> bool {
        matches!(self, Self::Attend(_) | Self::Recur(_) | Self::AttendSparse(_))
    }

    /// Whether it reads or writes a sequence's pages, or takes its tokens' positions.
    pub fn knows_positions(&self) -> bool {
        self.starts_layer()
            || matches!(
                self,
                Self::Rotate { .. } | Self::Convolve(_) | Self::Pool(_) | Self::CacheLines(_) | Self::Index(_)
            )
    }

    /// Whether both are matrices that take the same rows.
    pub fn runs_beside(&self, other: &Self) -> bool {
        matches!((self, other), (Self::MatMul { .. }, Self::MatMul { .. })) && self.inputs() == other.inputs()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Input | Self::Receive { .. } => vec![],
            Self::Streams { op, .. } => op.inputs_mut(),
            Self::Convolve(_) | Self::Pool(_) => self.histories_mut().into_iter().map(|it| &mut it.input).collect(),
            Self::CacheLines(LineCache { keys, values, .. }) => [keys].into_iter().chain(values).collect(),
            Self::Index(Indexer { queries, weights, cache, .. }) => {
                [queries, cache].into_iter().chain(weights).collect()
            }
            Self::AttendSparse(SparseAttention { query, window, cache, selection, .. }) => {
                let window = window.as_mut().map(|window| &mut window.input);
                [query].into_iter().chain(window).chain(cache).chain(selection).collect()
            }
            Self::Slice { input, .. }
            | Self::Norm { input, .. }
            | Self::Rotate { input, .. }
            | Self::Cap { input, .. }
            | Self::Send { input, .. }
            | Self::SelectRows { input } => vec![input],
            Self::MatMul { input, routing, .. } | Self::Bias { input, routing, .. } => {
                [input].into_iter().chain(routing).collect()
            }
            Self::Route { logits, inputs, .. } => [logits].into_iter().chain(&mut inputs.given).collect(),
            Self::Attend(Attention { query, rotary_query, appended, .. }) => {
                [query].into_iter().chain(rotary_query).chain(appended.iter_mut().flatten()).collect()
            }
            Self::Recur(net) => net.inputs_mut(),
            Self::Shortlist(Shortlist { logits, rescoring, .. }) => {
                [logits].into_iter().chain(rescoring.as_mut().map(|rescoring| &mut rescoring.input)).collect()
            }
            Self::Glu { gate: a, up: b, .. }
            | Self::MoeCombine { input: a, routing: b, .. }
            | Self::PlaceRows { base: a, rows: b }
            | Self::ConvolveOutputs { input: a, own_weights: b, .. }
            | Self::Concat { left: a, right: b }
            | Self::Add { base: a, delta: b, .. } => vec![a, b],
        }
    }
}
