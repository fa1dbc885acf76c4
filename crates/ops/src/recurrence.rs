//! Recurrent layers, which stand in for attention and keep a matrix for each head: gated delta nets, Kimi delta
//! attention (KDA) and Mamba-2. [`crate::scalar::recur`] defines them.

use crate::layout::BLOCK;
use crate::{Activation, Graph, Norm, Op, Rows, Value, VectorId};

/// A recurrent layer, from its projections on. Mamba-2 calls its queries C, its keys B, its values x and its key heads
/// groups.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence {
    /// The same in a whole graph.
    pub heads: RecurrentHeads,
    /// The queries, the keys and the values. Their inputs are equally wide.
    pub lines: [Convolved; 3],
    /// What the decays are made of: [`Recurrence::decays`] numbers for each value head, and a bias for each number.
    pub decay: Value,
    pub decay_bias: VectorId,
    /// Each value head's rate of decay, which is negative.
    pub decay_rate: VectorId,
    pub rule: Rule,
    /// Heads are numbered through all layers.
    pub first_head: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentHeads {
    /// There are as many query heads as key heads.
    pub keys: usize,
    /// A multiple of `keys`.
    pub values: usize,
    /// The sizes are multiples of 16, and under the delta rule of 32.
    pub key_size: usize,
    pub value_size: usize,
    pub order: HeadOrder,
}

/// Which value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Value head `h` reads key head `h % keys`.
    Tiled,
    /// Value head `h` reads key head `h / (values / keys)`.
    Grouped,
}

/// Channels that go through a short causal convolution, and then through SiLU.
#[derive(Clone, Copy, Debug)]
pub struct Convolved {
    pub input: Value,
    /// [`Recurrence::TAPS`] weights for each column of `input`, from the oldest position's.
    pub taps: VectorId,
    /// The first of the columns.
    pub start: usize,
}

/// What a matrix learns from a token, and what becomes of its answer to the query.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    Delta(DeltaRule),
    /// The matrix adds the product of the key and the value, times the time step of which its decay is made.
    Mamba {
        /// A bias for each column of the convolutions' inputs.
        conv_bias: Option<VectorId>,
        /// Mamba's D: how much of each head's value is added to its result.
        skip: VectorId,
    },
}

/// Queries and keys are normalized, and the matrix takes a step toward giving the value for the key.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub decay: Decay,
    /// The logit of each value head's step.
    pub step: Value,
    /// The norm of each head's result.
    pub norm: Norm,
    /// It multiplies that result, after `activation`, which is SiLU or a sigmoid.
    pub gate: Value,
    pub activation: Activation,
}

/// How a matrix forgets, given the biased input `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// The whole matrix is multiplied by `exp(rate * softplus(x))`.
    PerHead,
    /// As `PerHead`, with an `x` for each channel of the key. No key head is shared. With a `bound`, which is negative,
    /// the factor is `exp(bound * sigmoid(-rate * x))`.
    PerChannel { bound: Option<f32> },
}

impl RecurrentHeads {
    pub const MAX_KEY_SIZE: usize = 256;
    pub const MAX_VALUE_SIZE: usize = 128;

    /// The sizes of a query, a key and a value.
    #[inline]
    pub fn sizes(&self) -> [usize; 3] {
        [self.key_size, self.key_size, self.value_size]
    }

    /// The channels of all queries, all keys and all values.
    pub fn widths(&self) -> [usize; 3] {
        [self.keys * self.key_size, self.keys * self.key_size, self.values * self.value_size]
    }

    /// The query head, the key head and the value head that a value head reads.
    pub fn read_by(&self, head: usize) -> [usize; 3] {
        let key = match self.order {
            HeadOrder::Tiled => head % self.keys,
            HeadOrder::Grouped => head / (self.values / self.keys),
        };
        [key, key, head]
    }

    /// A head's state is its matrix, with a row for each channel of a key; and then for its query, its key and its
    /// value, the last inputs of their convolution. Heads that share a key must have equal copies of the first two.
    pub fn state_floats(&self) -> usize {
        self.key_size * self.value_size + (Recurrence::TAPS - 1) * (2 * self.key_size + self.value_size)
    }

    /// The epsilon, and the gains of a query and of a key, with which a norm gives a key the length 1, and a query
    /// one over the root of its size.
    #[inline]
    pub fn unit_norms(&self) -> (f32, [f32; 2]) {
        let size = self.key_size as f32;
        (1e-6 * (1.0 / size), [1.0 / size, 1.0 / size.sqrt()])
    }
}

impl Convolved {
    /// Lines of these widths that follow each other in one input.
    pub fn adjacent(input: Value, taps: VectorId, widths: [usize; 3]) -> [Self; 3] {
        [0, widths[0], widths[0] + widths[1]].map(|start| Self { input, taps, start })
    }
}

impl Recurrence {
    pub const TAPS: usize = 4;

    pub fn decay_kind(&self) -> Decay {
        match self.rule {
            Rule::Delta(rule) => rule.decay,
            Rule::Mamba { .. } => Decay::PerHead,
        }
    }

    /// How many decays a head has for each token.
    pub fn decays(&self) -> usize {
        if self.decay_kind() == Decay::PerHead { 1 } else { self.heads.key_size }
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        let mut inputs: Vec<_> = self.lines.iter_mut().map(|line| &mut line.input).collect();
        inputs.push(&mut self.decay);
        if let Rule::Delta(DeltaRule { step, gate, .. }) = &mut self.rule {
            inputs.extend([step, gate]);
        }
        inputs
    }
}

impl Graph {
    pub fn recur(&mut self, net: Recurrence) -> Value {
        let RecurrentHeads { keys, values, key_size, value_size, .. } = net.heads;
        let width = |value: Value| self.shape(value).width;
        assert!(key_size <= RecurrentHeads::MAX_KEY_SIZE && value_size <= RecurrentHeads::MAX_VALUE_SIZE);
        assert!(key_size.is_multiple_of(16) && value_size.is_multiple_of(16) && values.is_multiple_of(keys));
        assert_eq!(width(net.decay), values * net.decays());
        for (line, channels) in net.lines.iter().zip(net.heads.widths()) {
            assert!(width(line.input) == width(net.lines[0].input) && line.start + channels <= width(line.input));
            assert_eq!(self.vectors[line.taps.0].length, width(line.input) * Recurrence::TAPS);
        }
        if let Rule::Delta(rule) = net.rule {
            assert!(key_size.is_multiple_of(BLOCK) && value_size.is_multiple_of(BLOCK));
            assert!(rule.decay == Decay::PerHead || keys == values);
            assert!(matches!(rule.activation, Activation::Silu | Activation::Sigmoid));
            assert_eq!([rule.step, rule.gate].map(width), [values, values * value_size]);
        }
        self.push(Op::Recur(net), Rows::Tokens, values * value_size)
    }

    pub fn recurrences(&self) -> impl Iterator<Item = &Recurrence> {
        self.ops.iter().filter_map(|op| if let Op::Recur(net) = op { Some(net) } else { None })
    }
}
