//! Cuts a graph down to the few blocks that need all of its kernels.
//!
//! Kernels are specialized to a block's widths and types, and fuse the end of one block with the start of the next. So
//! an excerpt has each pair of neighbouring forms of block once.

use std::collections::HashSet;
use std::ops::Range;

use super::RecurrentForm;
use crate::{Attention, Graph, Heads, Op, Pooling, Value};

impl Graph {
    /// The same model without the blocks that repeat earlier ones. It keeps all vectors, and only the matrices in use.
    pub fn excerpt(&self) -> Self {
        let blocks = self.blocks();
        let forms: Vec<String> = blocks.iter().map(|block| self.form(block.clone())).collect();
        let is_kept = cover_pairs(&forms);
        let mut excerpt =
            Self { ops: vec![Op::Input], values: vec![self.shape(Self::INPUT)], matrices: Vec::new(), ..self.clone() };
        excerpt.exports.clear();
        // Each of this graph's values so far, or its stand-in, in the excerpt.
        let mut values = vec![Self::INPUT];
        for (index, block) in blocks.iter().enumerate() {
            self.copy_ops(values.len()..block.start, &mut excerpt, &mut values);
            if is_kept[index] {
                self.copy_ops(block.clone(), &mut excerpt, &mut values);
                continue;
            }
            // A later block may read this one's KV, and then gets that of the first of its form.
            let first = &blocks[forms.iter().position(|form| *form == forms[index]).expect("it has its own form")];
            values.extend_from_within(first.start..first.end - 1);
            values.push(values[block.start - 1]);
        }
        self.copy_ops(values.len()..self.ops.len(), &mut excerpt, &mut values);
        excerpt.with_kv_types(self.kv_types())
    }

    /// All that a block's kernels follow from. Packed matrices differ in the room for exceptions, which is left out.
    fn form(&self, block: Range<usize>) -> String {
        let form_of = |index: usize| {
            let op = self.ops[index];
            let inputs: Vec<_> = op.inputs().iter().map(|input| (input.0 + 1).checked_sub(block.start)).collect();
            let settings = match op {
                Op::MatMul { matrix, .. } => {
                    let matrix = &self.matrices[matrix.0];
                    format!("{} {} {} {}", matrix.kind, matrix.stack, matrix.groups, matrix.packing.is_some())
                }
                Op::Attend(Attention { heads: Heads { kv, size, latent, norms, rope, window, sinks, .. }, .. }) => {
                    format!(
                        "{kv} {size} {latent:?} {:?} {rope:?} {window:?} {}",
                        norms.map(|it| it.is_some()),
                        sinks.is_some()
                    )
                }
                Op::Recur(net) => format!("{:?}", RecurrentForm::of(&net)),
                Op::Norm { form, .. } => format!("{form:?}"),
                Op::Rotate { size, .. } => size.to_string(),
                Op::Pool(Pooling { group, .. }) => group.to_string(),
                Op::Glu { activation, .. } => activation.id().to_string(),
                Op::Route { rule, inputs, .. } => {
                    format!("{rule:?} {:?}", [inputs.bias, inputs.selection_bias].map(|bias| bias.is_some()))
                }
                Op::MoeCombine { scales, .. } => scales.is_some().to_string(),
                _ => String::new(),
            };
            format!("{:?} {:?} {inputs:?} {settings};", std::mem::discriminant(&op), self.values[index])
        };
        block.clone().map(form_of).collect()
    }

    fn copy_ops(&self, indices: Range<usize>, excerpt: &mut Self, values: &mut Vec<Value>) {
        for index in indices {
            values.push(excerpt.copy_op(self, Value(index), |value| values[value.0]));
        }
    }
}

/// Which items to keep, so that the first, the last, and every pair of neighbours are still there.
fn cover_pairs<T: Eq + std::hash::Hash>(items: &[T]) -> Vec<bool> {
    let mut is_kept = vec![false; items.len()];
    let mut pairs = HashSet::new();
    let mut last_kept = None;
    for (index, item) in items.iter().enumerate() {
        let before = index.checked_sub(1).map(|before| &items[before]);
        if pairs.insert((before, item)) {
            if last_kept != before {
                is_kept[index - 1] = true;
            }
            (is_kept[index], last_kept) = (true, Some(item));
        }
    }
    if last_kept != items.last() {
        is_kept[items.len() - 1] = true;
    }
    is_kept
}

#[cfg(test)]
mod tests {
    use outcore_formats::BlockType::{Q4_K, Q6_K};

    use super::*;
    use crate::Random;
    use crate::probe::Probe;

    #[test]
    fn every_pair_of_neighbours_stays_with_the_first_and_the_last() {
        let mut random = Random(1);
        for _ in 0..500 {
            let forms = 1 + random.below(4);
            let items: Vec<usize> = (0..random.below(40)).map(|_| random.below(forms)).collect();
            let kept: Vec<usize> = items.iter().zip(cover_pairs(&items)).filter(|it| it.1).map(|it| *it.0).collect();
            assert_eq!([kept.first(), kept.last()], [items.first(), items.last()]);
            assert!(items.windows(2).all(|pair| kept.windows(2).any(|other| other == pair)));
            assert!(kept.len() <= 2 * forms * forms + 2);
        }
    }

    #[test]
    fn an_excerpt_has_each_form_of_block_and_does_not_grow_with_the_model() {
        let excerpt = |layers: usize| {
            let kinds = [Q4_K, Q4_K, Q6_K].repeat(layers / 3);
            let probe = Probe { kinds, experts: Some((4, 2)), window: Some((40, 32)), ..Probe::default() };
            let graph = Probe { recurrent: Some(RecurrentForm::delta_net(32)), ..probe }.graph();
            let forms = |graph: &Graph| HashSet::<_>::from_iter(graph.blocks().into_iter().map(|it| graph.form(it)));
            let excerpt = graph.excerpt();
            assert_eq!(forms(&excerpt), forms(&graph));
            assert!(excerpt.attentions().all(|layer| excerpt.layer(layer.owner).appended.is_some()));
            excerpt.ops.len()
        };
        assert_eq!(excerpt(6), excerpt(60));
    }
}
