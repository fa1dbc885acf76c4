//! A probe's recurrent layer.

use outcore_formats::BlockType::F32;

use super::layers::Builder;
use crate::{Activation, Convolved, Decay, DeltaRule, HeadOrder, NormForm, Recurrence, RecurrentHeads, Rule, Value};

/// All that the kernels of a recurrent layer follow from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentForm {
    pub heads: RecurrentHeads,
    /// The decay and the gate's activation under the delta rule. Without them the rule is Mamba's.
    pub delta: Option<(Decay, Activation)>,
}

impl RecurrentForm {
    /// As in Qwen3.5.
    pub fn delta_net(size: usize) -> Self {
        let heads = RecurrentHeads { keys: 2, values: 4, key_size: size, value_size: size, order: HeadOrder::Tiled };
        Self { heads, delta: Some((Decay::PerHead, Activation::Silu)) }
    }

    pub fn kda(size: usize, bound: Option<f32>) -> Self {
        let heads = RecurrentHeads { keys: 3, values: 3, ..Self::delta_net(size).heads };
        Self { heads, delta: Some((Decay::PerChannel { bound }, Activation::Sigmoid)) }
    }

    pub fn mamba(key_size: usize, value_size: usize) -> Self {
        let heads = RecurrentHeads { keys: 2, values: 4, key_size, value_size, order: HeadOrder::Grouped };
        Self { heads, delta: None }
    }

    pub(super) fn of(net: &Recurrence) -> Self {
        let delta = if let Rule::Delta(rule) = net.rule { Some((rule.decay, rule.activation)) } else { None };
        Self { heads: net.heads, delta }
    }

    /// The same form with only a few heads.
    pub(super) fn small(self) -> Self {
        let values = if self.heads.keys == self.heads.values { 2 } else { 4 };
        Self { heads: RecurrentHeads { keys: 2, values, ..self.heads }, ..self }
    }
}

impl Builder<'_> {
    pub fn recurrent(&mut self, x: Value, RecurrentForm { heads, delta }: RecurrentForm) -> Value {
        let input = self.normed(x);
        let widths @ [_, _, inner] = heads.widths();
        let channels: usize = widths.iter().sum();
        let both = self.matmul(F32, input, channels + inner, None);
        let [mixed, gate] = [0..channels, channels..channels + inner].map(|it| self.graph.slice(both, it));
        let taps = self.vector(channels * Recurrence::TAPS);
        let mut lines = Convolved::adjacent(mixed, taps, widths);
        let mut decays = heads.values;
        if let Some((Decay::PerChannel { .. }, _)) = delta {
            decays *= heads.key_size;
            // Each line has an input and a convolution of its own, as in KDA.
            for line in &mut lines[1..] {
                line.input = self.matmul(F32, input, channels, None);
                line.taps = self.vector(channels * Recurrence::TAPS);
            }
        }
        let decay = self.matmul(F32, input, decays, None);
        let rule = match delta {
            Some((decay, activation)) => {
                let step = self.matmul(F32, input, heads.values, None);
                Rule::Delta(DeltaRule { decay, step, norm: self.norm(heads.value_size), gate, activation })
            }
            None => Rule::Mamba { conv_bias: self.extra(channels), skip: self.vector(heads.values) },
        };
        let decay_bias = self.vector(decays);
        let decay_rate = self.vector(heads.values);
        let mut result =
            self.graph.recur(Recurrence { heads, lines, decay, decay_bias, decay_rate, rule, first_head: 0 });
        if delta.is_none() {
            let gated = self.graph.glu(gate, result, Activation::Silu);
            let norm = self.norm(inner);
            result = self.graph.norm_as(gated, norm, NormForm { groups: heads.keys, centers: false });
        }
        let delta = self.matmul(F32, result, self.probe.width, None);
        self.graph.add(x, delta)
    }
}
