//! Matrices that only some converters join. The view has them apart, as other files and all adapters do.

use crate::{Error, Settings, Tensor};

/// The joined matrix, its parts, and the setting that gives the rows of the second.
const FUSED: [(&str, [&str; 2], &str); 2] = [
    ("attn_qkv_gate.weight", ["attn_qkv.weight", "attn_gate.weight"], "ssm.inner_size"),
    ("ssm_beta_alpha.weight", ["ssm_beta.weight", "ssm_alpha.weight"], "ssm.time_step_rank"),
];

/// One that does not fit its setting stays whole, and whoever misses its parts says so.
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
    let found = FUSED.iter().find_map(|(joined, names, key)| Some((tensor.name.strip_suffix(joined)?, names, key)));
    let Some((layer, [first, second], key)) = found else { return Ok(None) };
    let last_rows = settings.own_count(key)?.filter(|rows| (1..tensor.rows).contains(rows));
    let part = |name: &str, rows| Tensor { name: format!("{layer}{name}"), ..tensor.rows_of(tensor.rows, rows) };
    Ok(last_rows.map(|rows| tensor.rows - rows).map(|cut| [part(first, 0..cut), part(second, cut..tensor.rows)]))
}
