//! Gated delta nets, which stand in for attention and keep a state of fixed size.

use outcore_ops::layout::BLOCK;
use outcore_ops::{Activation, Convolved, Decay, DeltaRule, Graph, HeadOrder, Recurrence, RecurrentHeads, Rule, Value};

use super::{Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::{ANY, Source};

/// `x` has been normalized. `activation` is the output gate's: SiLU or a sigmoid.
pub(crate) fn delta_net(
    graph: &mut Graph,
    layer: &Source<'_>,
    activation: Activation,
    x: Value,
) -> Result<Value, Error> {
    let width = layer.width()?;
    let heads = recurrent_heads(&layer.whole(), head_order(layer)?, BLOCK)?;
    let widths @ [_, _, inner] = heads.widths();
    let channels = widths.iter().sum();

    let mut inputs =
        vec![Linear::load(layer, "attn_qkv", width, channels)?, Linear::load(layer, "attn_gate", width, inner)?];
    inputs.extend(step_and_decay(layer, heads)?);
    let [mixed, gate, step, decay] = matmul_all(graph, inputs, x, None)[..] else {
        unreachable!("each matrix has a result")
    };
    let taps = graph.vector(layer.vectors("ssm_conv1d", Recurrence::TAPS, channels)?);
    let decay_bias = graph.vector(layer.vector("ssm_dt.bias", heads.values)?);
    let decay_rate = graph.vector(layer.vector("ssm_a", heads.values)?);
    let norm = RmsNorm::load(layer, "ssm_norm", heads.value_size)?.register(graph);
    let lines = Convolved::adjacent(mixed, taps, widths);
    let rule = Rule::Delta(DeltaRule { decay: Decay::PerHead, step, norm, gate, activation });
    let result = graph.recur(Recurrence { heads, lines, decay, decay_bias, decay_rate, rule, first_head: 0 });
    Ok(Linear::load(layer, "ssm_out", inner, width)?.apply(graph, result))
}

/// The heads that the `ssm` settings describe. Their sizes must be multiples of `unit`.
pub(super) fn recurrent_heads(model: &Source<'_>, order: HeadOrder, unit: usize) -> Result<RecurrentHeads, Error> {
    model.count("ssm.conv_kernel", Recurrence::TAPS..=Recurrence::TAPS)?;
    let key_size = model.count("ssm.state_size", unit..=RecurrentHeads::MAX_KEY_SIZE)?;
    let keys = model.count("ssm.group_count", ANY)?;
    let values = model.count("ssm.time_step_rank", ANY)?;
    let inner = model.count("ssm.inner_size", ANY)?;
    let value_size = inner / values;
    let are_whole = key_size.is_multiple_of(unit) && inner.is_multiple_of(values * unit) && values.is_multiple_of(keys);
    if !are_whole || value_size > RecurrentHeads::MAX_VALUE_SIZE {
        return Err(Error::Unsupported(format!(
            "a recurrent layer with {keys} keys of {key_size}, and {inner} values in {values} heads (heads must share \
             keys evenly, and have sizes that are multiples of {unit}, with at most {} values)",
            RecurrentHeads::MAX_VALUE_SIZE
        )));
    }
    Ok(RecurrentHeads { keys, values, key_size, value_size, order })
}

/// Converters reorder the value heads of each family after Qwen3-Next, and only Ollama's says whether it has.
fn head_order(model: &Source<'_>) -> Result<HeadOrder, Error> {
    let is_reordered = model.file.settings().flag(&model.key("ssm.v_head_reordered"))?;
    Ok(if is_reordered.unwrap_or(model.architecture != "qwen3next") { HeadOrder::Tiled } else { HeadOrder::Grouped })
}

/// Qwen3-Next has both in one matrix, with the steps and then the decays of each key head's value heads.
fn step_and_decay(layer: &Source<'_>, heads: RecurrentHeads) -> Result<[Linear; 2], Error> {
    let width = layer.width()?;
    if !layer.has("ssm_ba") {
        let load = |name| Linear::load(layer, name, width, heads.values);
        return Ok([load("ssm_beta")?, load("ssm_alpha")?]);
    }
    let both = layer.matrix("ssm_ba", width, 2 * heads.values)?;
    let sharing = heads.values / heads.keys;
    Ok([0, sharing].map(|start| Linear { matrix: both.rows_of(2 * sharing, start..start + sharing), bias: None }))
}
