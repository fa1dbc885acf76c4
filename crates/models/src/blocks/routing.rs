//! Reads how a layer chooses and weighs its experts.

use outcore_ops::{Embedding, ExpertGroups, Graph, RoutingInputs, RoutingRule, Scoring, Value, Vector};

use crate::Error;
use crate::source::Source;

pub(super) struct Routing {
    used: usize,
    rule: RoutingRule,
    inputs: RoutingInputs<Vector, Value>,
}

impl Routing {
    /// `usual` is the family's rule where the file says nothing.
    pub fn load(layer: &Source<'_>, experts: usize, usual: RoutingRule, given: Option<Value>) -> Result<Self, Error> {
        let used = layer.count("expert_used_count", 1..=experts.min(Graph::MAX_USED))?;
        let scoring = match layer.optional_count("expert_gating_func", 0..=usize::MAX)? {
            None | Some(0) => usual.scoring,
            Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(4) => Scoring::SqrtSoftplus,
            Some(other) => {
                let key = layer.key("expert_gating_func");
                return Err(Error::Unsupported(format!("an unknown kind of routing ({key} = {other})")));
            }
        };
        let rule = RoutingRule {
            scoring,
            groups: groups(layer, scoring, experts, used)?,
            normalized: layer.file.settings().flag(&layer.key("expert_weights_norm"))?.unwrap_or(usual.normalized),
            scale: layer.optional_factor("expert_weights_scale")?.unwrap_or(usual.scale),
        };
        let bias = layer.optional_vector("ffn_gate_inp.bias", experts)?;
        let selection_bias = layer.optional_vector("exp_probs_b.bias", experts)?;
        Ok(Self { used, rule, inputs: RoutingInputs { bias, selection_bias, given } })
    }

    pub fn apply(self, graph: &mut Graph, logits: Value) -> Value {
        let RoutingInputs { bias, selection_bias, given } = self.inputs;
        let [bias, selection_bias] = [bias, selection_bias].map(|bias| bias.map(|bias| graph.vector(bias)));
        graph.route(logits, self.used, self.rule, RoutingInputs { bias, selection_bias, given })
    }
}

/// Each token's experts, if this is one of the first layers, in which a table has them for each id.
pub(crate) fn experts_by_id(graph: &mut Graph, layer: &Source<'_>) -> Result<Option<Value>, Error> {
    if layer.layer >= Some(layer.optional_count("hash_layer_count", 0..=usize::MAX)?.unwrap_or(0)) {
        return Ok(None);
    }
    let used = layer.count("expert_used_count", 1..=Graph::MAX_USED)?;
    let vocabulary = graph.embedding.vocabulary;
    let name = layer.shaped("ffn_gate_tid2eid", [used, vocabulary, 1])?.name.clone();
    Ok(Some(graph.look_up(Embedding::new(name, used.next_multiple_of(4), vocabulary))))
}

fn groups(layer: &Source<'_>, scoring: Scoring, experts: usize, used: usize) -> Result<Option<ExpertGroups>, Error> {
    let count = layer.optional_count("expert_group_count", 0..=experts)?.unwrap_or(0).max(1);
    let kept = layer.optional_count("expert_group_used_count", 0..=count)?.filter(|&kept| kept > 0).unwrap_or(count);
    // GGUF has no key for this. DeepSeek V2, with its softmax, takes a group's best, and all since then the best two.
    let groups = ExpertGroups { count, used: kept, sums_two: scoring != Scoring::Softmax };
    if kept < count && !groups.fit(experts, used) {
        return Err(Error::Inconsistent(format!(
            "a token cannot use {used} of {experts} experts from {kept} of {count} equal groups"
        )));
    }
    Ok((kept < count).then_some(groups))
}
