//! How a router's logits become a token's experts and their weights. [`crate::scalar::route`] defines it.

/// What turns logits into scores. The discriminant is the kernels' id for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// The square root of the softplus.
    SqrtSoftplus,
}

/// Equal groups of consecutive experts, of which a token may use only the best few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
    /// Whether a group counts as the sum of its two best experts, and not as its best alone.
    pub sums_two: bool,
}

impl ExpertGroups {
    /// Whether so many experts make these groups, and a token finds `used` of them in its own.
    pub fn fit(self, experts: usize, used: usize) -> bool {
        (1..=self.count).contains(&self.used)
            && experts.is_multiple_of(self.count)
            && experts / self.count > usize::from(self.sums_two)
            && experts / self.count * self.used >= used
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoutingRule {
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen experts' scores are divided by their sum.
    pub normalized: bool,
    /// Multiplies each weight.
    pub scale: f32,
}

impl RoutingRule {
    /// The experts with the best logits, weighted by a softmax over those alone.
    pub const SOFTMAX: Self = Self { scoring: Scoring::Softmax, groups: None, normalized: true, scale: 1.0 };

    /// Whether logits can stand in for scores, so that only the chosen experts' are exponentiated.
    pub fn ranks_logits(self, has_selection_bias: bool) -> bool {
        self.scoring == Scoring::Softmax && self.normalized && self.groups.is_none() && !has_selection_bias
    }
}

/// What a routing reads beside its logits: ids in a graph, and rows in [`crate::scalar::route`].
#[derive(Clone, Copy, Debug)]
pub struct RoutingInputs<Vector, Row> {
    /// Added to the logits.
    pub bias: Option<Vector>,
    /// Added to the scores when experts are chosen, and not when they are weighted.
    pub selection_bias: Option<Vector>,
    /// The experts' numbers, as floats in the first columns, where a table chooses and the scores only weigh.
    pub given: Option<Row>,
}

impl<Vector, Row> RoutingInputs<Vector, Row> {
    pub const NONE: Self = Self { bias: None, selection_bias: None, given: None };
}
