//! Routing: the experts that a token goes through, and their weights.

use super::math::{exp, reciprocal, reciprocal_root, settle, sigmoid, softplus};
use crate::layout::BLOCK;
use crate::{ExpertGroups, RoutingInputs, RoutingRule, Scoring};

/// One slot of a routing.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Choice {
    pub expert: u32,
    pub weight: f32,
}

/// Fills `out` with the best experts, best first, or with those that are given, in their order.
///
/// Ties, of experts and of groups, go to the lower index. The order is total, so that even NaN logits name distinct
/// experts. Given ones may repeat, and a number out of range stands for the nearest expert.
pub fn route(logits: &[f32], rule: RoutingRule, inputs: RoutingInputs<&[f32], &[f32]>, out: &mut [Choice]) {
    let mut scores = biased(logits, inputs.bias);
    let ranks_logits = rule.ranks_logits(inputs.selection_bias.is_some()) && inputs.given.is_none();
    if !ranks_logits {
        score(rule.scoring, &mut scores);
    }
    if let Some(given) = inputs.given {
        let last = logits.len() as u32 - 1;
        out.iter_mut().zip(given).for_each(|(choice, &number)| choice.expert = (number as u32).min(last));
    } else {
        let mut keys = biased(&scores, inputs.selection_bias);
        if let Some(groups) = rule.groups {
            keep_best_groups(groups, &mut keys);
        }
        out.iter_mut().zip(ranked(&keys)).for_each(|(choice, expert)| choice.expert = expert as u32);
    }

    let first = scores[out[0].expert as usize];
    for choice in out.iter_mut() {
        let score = scores[choice.expert as usize];
        choice.weight = if ranks_logits { exp(score - first) } else { score };
    }
    // The sum starts above zero, since all scores may be zero.
    let sum = out.iter().fold(1e-20, |sum, choice| sum + choice.weight);
    let factor = if rule.normalized { reciprocal(sum) * rule.scale } else { rule.scale };
    out.iter_mut().for_each(|choice| choice.weight *= factor);
}

fn biased(row: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    bias.map_or_else(|| row.to_vec(), |bias| row.iter().zip(bias).map(|(x, bias)| settle(x + bias)).collect())
}

/// Turns logits into scores. A softmax is summed by blocks.
fn score(scoring: Scoring, row: &mut [f32]) {
    match scoring {
        Scoring::Softmax => {
            let best = row.iter().copied().max_by(f32::total_cmp).expect("there are experts");
            row.iter_mut().for_each(|x| *x = exp(*x - best));
            let block = |x: &[f32]| x.iter().fold(0.0, |sum, x| sum + x);
            let inverse = reciprocal(row.chunks(BLOCK).fold(0.0, |sum, x| sum + block(x)));
            row.iter_mut().for_each(|x| *x *= inverse);
        }
        Scoring::Sigmoid => row.iter_mut().for_each(|x| *x = sigmoid(*x)),
        Scoring::SqrtSoftplus => row.iter_mut().for_each(|x| {
            let square = softplus(*x);
            *x = square * reciprocal_root(square);
        }),
    }
}

/// The indexes of `keys`, from the best on.
fn ranked(keys: &[f32]) -> impl Iterator<Item = usize> {
    let order = |a: &usize, b: &usize| keys[*a].total_cmp(&keys[*b]).then(b.cmp(a));
    let mut last = None;
    std::iter::from_fn(move || {
        last = (0..keys.len()).filter(|index| last.is_none_or(|last| order(index, &last).is_lt())).max_by(order);
        last
    })
}

/// Gives the experts of all other groups the key minus infinity.
fn keep_best_groups(groups: ExpertGroups, keys: &mut [f32]) {
    let size = keys.len() / groups.count;
    let key_of = |group: &[f32]| {
        ranked(group).take(1 + usize::from(groups.sums_two)).fold(0.0, |sum, expert| sum + group[expert])
    };
    let group_keys: Vec<f32> = keys.chunks(size).map(key_of).collect();
    ranked(&group_keys).skip(groups.used).for_each(|group| keys[group * size..][..size].fill(f32::NEG_INFINITY));
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGMOID: RoutingRule = RoutingRule { scoring: Scoring::Sigmoid, ..RoutingRule::SOFTMAX };

    fn routed(logits: &[f32], rule: RoutingRule, inputs: RoutingInputs<&[f32], &[f32]>) -> [Choice; 3] {
        let mut out = [Choice { expert: 9, weight: 0.0 }; 3];
        route(logits, rule, inputs, &mut out);
        out
    }

    fn experts(logits: &[f32], rule: RoutingRule) -> [u32; 3] {
        routed(logits, rule, RoutingInputs::NONE).map(|choice| choice.expert)
    }

    #[test]
    fn ties_go_to_the_lower_expert_and_nan_names_none_twice() {
        for scoring in [Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus] {
            let rule = RoutingRule { scoring, ..RoutingRule::SOFTMAX };
            assert_eq!(experts(&[1.0, 2.0, -3.0, 2.0, 1.0], rule), [1, 3, 0]);
            assert_eq!(experts(&[f32::NAN; 4], rule), [0, 1, 2]);
        }
    }

    #[test]
    fn groups_count_as_their_best_or_their_best_two_and_ties_go_to_the_lower() {
        let rule = |sums_two| RoutingRule { groups: Some(ExpertGroups { count: 3, used: 1, sums_two }), ..SIGMOID };
        let logits = [3.0, -5.0, -4.0, 1.0, 2.0, -9.0, 2.0, 1.0, 0.0];
        assert_eq!(experts(&logits, rule(false)), [0, 2, 1]);
        assert_eq!(experts(&logits, rule(true)), [4, 3, 5]);
    }

    #[test]
    fn weights_come_from_the_scores_whatever_chooses() {
        let logits = [0.5_f32, -1.0, 2.0, 0.0];
        let all: f32 = logits.iter().map(|x| x.exp()).sum();
        let selection_bias = Some(&[0.0, 9.0, 0.0, 5.0][..]);
        let given = Some(&[7.0, 1.0, 1.0, 0.0][..]);
        for (scoring, scores) in [
            (Scoring::Softmax, logits.map(|x| x.exp() / all)),
            (Scoring::Sigmoid, logits.map(|x| 1.0 / (1.0 + (-x).exp()))),
            (Scoring::SqrtSoftplus, logits.map(|x| x.exp().ln_1p().sqrt())),
        ] {
            for (inputs, chosen, normalized) in [
                (RoutingInputs { selection_bias, ..RoutingInputs::NONE }, [1, 3, 2], true),
                (RoutingInputs { given, ..RoutingInputs::NONE }, [3, 1, 1], true),
                (RoutingInputs::NONE, [2, 0, 3], false),
            ] {
                let found = routed(&logits, RoutingRule { scoring, groups: None, normalized, scale: 2.5 }, inputs);
                let sum: f32 = if normalized { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
                for (choice, expert) in found.into_iter().zip(chosen) {
                    assert_eq!(choice.expert as usize, expert, "{scoring:?}");
                    assert!((choice.weight - 2.5 * scores[expert] / sum).abs() < 2e-6, "{scoring:?}");
                }
            }
        }
    }
}
