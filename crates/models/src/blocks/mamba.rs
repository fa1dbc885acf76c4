//! Mamba-2: a recurrent layer whose heads share their keys and queries in groups.

use outcore_ops::layout::BLOCK;
use outcore_ops::{Activation, Convolved, Graph, HeadOrder, Norm, NormForm, Recurrence, Rule, Value};

use super::delta_net::recurrent_heads;
use super::{Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::Source;

/// The sizes of heads are multiples of this.
const HEAD_UNIT: usize = 16;

/// `x` has been normalized.
pub(crate) fn mamba2(graph: &mut Graph, layer: &Source<'_>, x: Value) -> Result<Value, Error> {
    let width = layer.width()?;
    let heads = recurrent_heads(&layer.whole(), HeadOrder::Grouped, HEAD_UNIT)?;
    let [_, key_width, inner] = heads.widths();
    let channels = inner + 2 * key_width;
    let group_width = inner / heads.keys;
    if !group_width.is_multiple_of(BLOCK) || group_width > Norm::MAX_WIDTH {
        let rule = format!("not a multiple of {BLOCK} up to {}", Norm::MAX_WIDTH);
        return Err(Error::Unsupported(format!("Mamba-2 with {group_width} values in a group ({rule})")));
    }

    let parts = [inner, channels, heads.values].map(|outputs| ("ssm_in", outputs));
    let linears = Linear::split(layer, "ssm_in", parts, [width, 1])?;
    let [gate, mixed, decay] = matmul_all(graph, linears.into(), x, None)[..] else {
        unreachable!("each matrix has a result")
    };
    let taps = graph.vector(layer.vectors("ssm_conv1d", Recurrence::TAPS, channels)?);
    let [value, key, query] = Convolved::adjacent(mixed, taps, [inner, key_width, key_width]);
    let decay_bias = graph.vector(layer.vector("ssm_dt.bias", heads.values)?);
    let decay_rate = graph.vector(layer.vectors("ssm_a", 1, heads.values)?);
    let rule = Rule::Mamba {
        conv_bias: layer.optional_vector("ssm_conv1d.bias", channels)?.map(|bias| graph.vector(bias)),
        skip: graph.vector(layer.vectors("ssm_d", 1, heads.values)?),
    };
    let lines = [query, key, value];
    let result = graph.recur(Recurrence { heads, lines, decay, decay_bias, decay_rate, rule, first_head: 0 });

    let gated = graph.glu(gate, result, Activation::Silu);
    let norm = RmsNorm::with(layer, layer.vectors("ssm_norm", group_width, heads.keys)?)?;
    let normed = norm.apply_as(graph, gated, NormForm { groups: heads.keys, centers: false });
    Ok(Linear::load(layer, "ssm_out", inner, width)?.apply(graph, normed))
}
