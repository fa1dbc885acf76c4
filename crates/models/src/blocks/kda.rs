//! Kimi delta attention (KDA): a delta net with a decay for each channel of a key, and with gates of low rank.

use outcore_ops::layout::BLOCK;
use outcore_ops::{
    Activation, Convolved, Decay, DeltaRule, Graph, HeadOrder, Recurrence, RecurrentHeads, Rule, Value, Vector,
};

use super::{Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::Source;

/// `x` has been normalized.
pub(crate) fn kda(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let width = layer.width()?;
    let heads = heads(layer)?;
    let size = heads.key_size;
    let inner = heads.values * size;

    let outputs =
        [("attn_q", inner), ("attn_k", inner), ("attn_v", inner), ("ssm_beta", heads.values), ("ssm_f_a", size)];
    let linears = outputs.into_iter().map(|(name, outputs)| Linear::load(layer, name, width, outputs));
    let [query, key, value, step, decay] = matmul_all(graph, linears.collect::<Result<_, _>>()?, x, None)[..] else {
        unreachable!("each matrix has a result")
    };
    let decay = Linear::load(layer, "ssm_f_b", size, inner)?.apply(graph, decay);
    let gate = Linear::load(layer, "ssm_g_a", width, size)?.apply(graph, x);
    let gate = Linear::load(layer, "ssm_g_b", size, inner)?.apply(graph, gate);

    let mut line = |input, name| {
        let name = Some(layer.shaped(name, [Recurrence::TAPS, 1, inner])?.name.clone());
        let taps = graph.vector(Vector { name, start: 0, length: Recurrence::TAPS * inner });
        Ok::<_, Error>(Convolved { input, taps, start: 0 })
    };
    let lines = [line(query, "ssm_conv1d_q")?, line(key, "ssm_conv1d_k")?, line(value, "ssm_conv1d_v")?];
    let decay_bias = graph.vector(layer.vector("ssm_dt.bias", inner)?);
    let decay_rate = graph.vector(layer.vector("ssm_a", heads.values)?);
    let rule = Rule::Delta(DeltaRule {
        decay: Decay::PerChannel { bound: lower_bound(layer)? },
        step,
        norm: RmsNorm::load(layer, "ssm_norm", size)?.register(graph),
        gate,
        activation: Activation::Sigmoid,
    });
    let result = graph.recur(Recurrence { heads, lines, decay, decay_bias, decay_rate, rule, first_head: 0 });
    Ok(Linear::load(layer, "attn_output", inner, width)?.apply(graph, result))
}

/// GGUF has no key for the number of heads, so the first such layer's rates tell it for all.
fn heads(layer: &Source<'_>) -> Result<RecurrentHeads, Error> {
    let model = layer.whole();
    model.count("ssm.conv_kernel", Recurrence::TAPS..=Recurrence::TAPS)?;
    let size = model.count("kda.head_dim", BLOCK..=RecurrentHeads::MAX_VALUE_SIZE)?;
    if !size.is_multiple_of(BLOCK) {
        return Err(Error::Unsupported(format!("KDA with heads of {size}, no multiple of {BLOCK}")));
    }
    let first = model.layers()?.into_iter().find(|layer| layer.has("ssm_a")).unwrap_or(*layer);
    let count = first.tensor("ssm_a")?.columns;
    Ok(RecurrentHeads { keys: count, values: count, key_size: size, value_size: size, order: HeadOrder::Tiled })
}

/// The least logarithm of a decay, if the gate has one.
fn lower_bound(model: &Source<'_>) -> Result<Option<f32>, Error> {
    let key = model.key("kda.gate_lower_bound");
    match model.file.settings().float(&key)? {
        Some(bound) if bound > -f32::MIN_POSITIVE => {
            Err(Error::Inconsistent(format!("the setting {key} should be negative, and is {bound:?}")))
        }
        bound => Ok(bound),
    }
}
