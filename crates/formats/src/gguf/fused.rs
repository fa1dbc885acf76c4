//! Matrices that only some converters join. The view has them apart, as other files and all adapters do.

use crate::selection::Selection;
use crate::{Error, Settings, Tensor};

/// A matrix that holds the rows of two others.
struct Fused {
    name: &'static str,
    parts: [&'static str; 2],
    /// The setting that gives the rows of the second part.
    rows_key: &'static str,
}

const FUSED: [Fused; 4] = [
    Fused { name: "attn_qkv_gate.weight", parts: ["attn_qkv.weight", "attn_gate.weight"], rows_key: "ssm.inner_size" },
    Fused {
        name: "ssm_beta_alpha.weight",
        parts: ["ssm_beta.weight", "ssm_alpha.weight"],
        rows_key: "ssm.time_step_rank",
    },
    Fused {
        name: "hc_attn_down_inject.weight",
        parts: ["hc_attn_down.weight", "hc_attn_inject.weight"],
        rows_key: "hyper_connection.count",
    },
    Fused {
        name: "hc_ffn_down_inject.weight",
        parts: ["hc_ffn_down.weight", "hc_ffn_inject.weight"],
        rows_key: "hyper_connection.count",
    },
];

/// Splits the fused matrices. A matrix that does not fit its setting stays whole, and the model then reports that its
/// parts are missing.
pub(super) fn separate(settings: &Settings, tensors: Vec<Tensor>) -> Result<Vec<Tensor>, Error> {
    let mut apart = Vec::new();
    for tensor in tensors {
        match parts(settings, &tensor)? {
            Some(parts) => apart.extend(parts),
            None => apart.push(tensor),
        }
    }
    Ok(apart)
}

fn parts(settings: &Settings, tensor: &Tensor) -> Result<Option<[Tensor; 2]>, Error> {
    if let Some(layer) = tensor.name.strip_suffix("ssm_in.weight") {
        return delta_net_inputs(settings, layer, tensor);
    }
    let found = FUSED.iter().find_map(|fused| Some((tensor.name.strip_suffix(fused.name)?, fused)));
    let Some((layer, Fused { parts: [first, second], rows_key, .. })) = found else { return Ok(None) };
    let last_rows = settings.architecture_count(rows_key)?.filter(|rows| (1..tensor.rows).contains(rows));
    let part = |name: &str, rows| Tensor { name: format!("{layer}{name}"), ..tensor.rows_of(tensor.rows, rows) };
    Ok(last_rows.map(|rows| tensor.rows - rows).map(|cut| [part(first, 0..cut), part(second, cut..tensor.rows)]))
}

/// Earlier files of Qwen3-Next keep its one projection into a delta net as transformers has it.
fn delta_net_inputs(settings: &Settings, layer: &str, tensor: &Tensor) -> Result<Option<[Tensor; 2]>, Error> {
    if settings.string("general.architecture")? != Some("qwen3next") {
        return Ok(None);
    }
    let count = |key| Ok::<_, Error>(settings.architecture_count(key)?.unwrap_or(0));
    let selections = Selection::delta_net_inputs(tensor.rows, count("ssm.group_count")?, count("ssm.state_size")?);
    let part = |name: &str, selection| Tensor { name: format!("{layer}{name}"), ..tensor.with_rows(selection) };
    Ok(selections.map(|[mixed, gates]| [part("attn_qkv.weight", mixed), part("attn_gate.weight", gates)]))
}
