//! Gated delta nets, which stand in for attention and keep a state of fixed size.

use outcore_ops::{Activation, DeltaNet, Graph, Value, layout};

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
    let model = layer.whole();
    let size = model.count("ssm.state_size", layout::BLOCK..=DeltaNet::MAX_SIZE)?;
    let key_heads = model.count("ssm.group_count", ANY)?;
    let value_heads = model.count("ssm.time_step_rank", ANY)?;
    model.count("ssm.conv_kernel", DeltaNet::TAPS..=DeltaNet::TAPS)?;
    let inner = model.count("ssm.inner_size", ANY)?;
    let channels = (2 * key_heads + value_heads) * size;
    if inner != value_heads * size || !size.is_multiple_of(layout::BLOCK) {
        return Err(Error::Unsupported(format!(
            "a delta net with keys of {size}, and {inner} values in {value_heads} heads"
        )));
    }

    let inputs = [("attn_qkv", channels), ("attn_gate", inner), ("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
    let inputs = inputs.into_iter().map(|(name, outputs)| Linear::load(layer, name, width, outputs));
    let inputs = matmul_all(graph, inputs.collect::<Result<_, _>>()?, x, None);
    let net = DeltaNet {
        mixed: inputs[0],
        gate: inputs[1],
        step: inputs[2],
        decay: inputs[3],
        key_heads,
        value_heads,
        size,
        taps: graph.vector(layer.vectors("ssm_conv1d", DeltaNet::TAPS, channels)?),
        decay_bias: graph.vector(layer.vector("ssm_dt.bias", value_heads)?),
        decay_rate: graph.vector(layer.vector("ssm_a", value_heads)?),
        norm: RmsNorm::load(layer, "ssm_norm", size)?.register(graph),
        activation,
        first_head: 0,
    };
    let result = graph.recur(net);
    Ok(Linear::load(layer, "ssm_out", inner, width)?.apply(graph, result))
}
