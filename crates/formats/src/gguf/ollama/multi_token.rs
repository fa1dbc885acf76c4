//! Qwen's multi-token block, which Ollama keeps under `mtp.`. The view has it as the block after the last layer.

use std::collections::HashMap;

use crate::source::Source;
use crate::{Error, Settings, Tensor};

const JOINING: &str = "mtp.fc.weight";
const LAYER: &str = "mtp.layers.0.";
const EXPERTS: &str = "mtp.layers.0.mlp.experts.";

/// Ollama's name and llama.cpp's for the norms around the layer. Qwen's norms multiply by one more than their weights.
/// The converter adds that 1 where a name ends in `_norm.weight`, and so to the layer's norms and not to these.
const OUTER_NORMS: [(&str, &str); 3] = [
    ("mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight"),
    ("mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight"),
    ("mtp.norm.weight", "nextn.shared_head_norm.weight"),
];

/// A block whose experts do not make whole stacks keeps its names, and the model runs without it.
pub(super) fn translate(settings: &mut Settings, tensors: &mut Vec<Tensor>, architecture: &str) -> Result<(), Error> {
    let further_key = format!("{architecture}.nextn_predict_layers");
    if settings.get(&further_key).is_some() || !tensors.iter().any(|tensor| tensor.name == JOINING) {
        return Ok(());
    }
    let layers = settings.architecture_count("block_count")?.and_then(|count| u16::try_from(count).ok());
    let (Some(layers), Some(stacks)) = (layers, stacked_experts(tensors)) else { return Ok(()) };
    tensors.retain(|tensor| !tensor.name.starts_with(EXPERTS));
    tensors.extend(stacks);

    let in_block = |name: &str| format!("blk.{layers}.{name}");
    for tensor in tensors {
        if tensor.name == JOINING {
            tensor.name = in_block("nextn.eh_proj.weight");
        } else if let Some(name) = tensor.name.strip_prefix(LAYER) {
            tensor.name = in_block(name);
        } else if let Some((_, name)) = OUTER_NORMS.iter().find(|(name, _)| tensor.name == *name) {
            *tensor = tensor.mapped(|weight| weight + 1.0).named(in_block(name));
        }
    }
    settings.insert(format!("{architecture}.block_count"), u32::from(layers) + 1);
    settings.insert(further_key, 1);
    Ok(())
}

/// Where a checkpoint has a tensor for each expert, the converter stacks only those of the model's own layers.
fn stacked_experts(tensors: &[Tensor]) -> Option<Vec<Tensor>> {
    let by_name: HashMap<&str, &Tensor> =
        tensors.iter().filter_map(|tensor| Some((tensor.name.strip_prefix(EXPERTS)?, tensor))).collect();
    if by_name.is_empty() {
        return Some(Vec::new());
    }
    let matrices = ["gate", "up", "down"];
    let count = by_name.len().div_ceil(matrices.len());
    let stack = |matrix: &str| {
        let expert = |index: usize| by_name.get(&*format!("{index}.{matrix}_proj.weight")).copied();
        let first = expert(0)?;
        let is_alike =
            |it: &&Tensor| (it.kind, it.columns, it.rows, it.stack) == (first.kind, first.columns, first.rows, 1);
        let placed = |index: usize| Some((index * first.rows, expert(index).filter(is_alike)?.clone()));
        let source = Source::Joined((0..count).map(placed).collect::<Option<_>>()?);
        let joined = Tensor { rows: count * first.rows, source, ..first.clone() };
        Some(joined.stacked(count).named(format!("{LAYER}ffn_{matrix}_exps.weight")))
    };
    matrices.into_iter().map(stack).collect()
}
