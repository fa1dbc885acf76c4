//! Converts a model's stored tensors to GGUF's: their shapes and types, and how experts are stacked.

use std::collections::BTreeMap;
use std::path::Path;

use super::config::USE_ANOTHER;
use super::header::Entry;
use super::names::{Layout, Target, Transform, numbered};
use crate::disk::Shard;
use crate::model_file::all_rows_match;
use crate::source::Source;
use crate::{Error, KeyPatterns, Tensor};

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub(super) fn convert(
    folder: &Path,
    shards: &[Shard],
    layout: &Layout,
    tied: bool,
    entries: &[Entry],
) -> Result<Vec<Tensor>, Error> {
    let mut tensors = Vec::new();
    let mut stacks: BTreeMap<String, Vec<(usize, &Entry)>> = BTreeMap::new();
    for entry in entries {
        let targets = layout.targets(&entry.name);
        // A stack of separate experts is never rearranged.
        if targets.is_empty()
            || targets.iter().any(|target| target.expert.is_some() && target.transform != Transform::Same)
        {
            let cause = format!("outcore has no use for the tensor {}, so it would answer wrongly", entry.name);
            return Err(Error::refused(folder, cause, USE_ANOTHER));
        }
        for target in targets {
            match target.expert {
                Some(expert) => stacks.entry(target.name).or_default().push((expert, entry)),
                None => tensors.push(arranged(layout, target, entry).ok_or_else(|| entry.misshapen(folder))?),
            }
        }
    }
    for (name, experts) in stacks {
        let cause = format!("the experts of {name} are not all there, or differ in shape or type");
        tensors.push(stacked(name, experts).ok_or_else(|| Error::layout(folder, cause))?);
    }
    if !layout.family.borrows_tables {
        tie(folder, shards, tied, &mut tensors)?;
    }
    // Layer by layer, whatever the shards, so that one model always converts to the same file.
    tensors.sort_by_cached_key(|tensor| (numbered(&tensor.name, "blk.").map(|(layer, _)| layer), tensor.name.clone()));
    Ok(tensors)
}

fn arranged(layout: &Layout, Target { name, transform, .. }: Target, entry: &Entry) -> Option<Tensor> {
    let stored = match (transform, &entry.shape[..]) {
        (Transform::Kernel(_) | Transform::StackedKernel(_), &[channels, 1, taps]) => {
            entry.tensor_of_shape(name, &[channels, taps])?
        }
        (Transform::Column | Transform::Decay(Transform::Column), &[rows]) => {
            entry.tensor_of_shape(name, &[rows, 1])?
        }
        (Transform::RowForEachKeyHead, &[length]) => {
            let rows = Some(layout.delta_key_heads).filter(|&rows| length > 0 && length.is_multiple_of(rows))?;
            entry.tensor_of_shape(name, &[rows, length / rows])?
        }
        (Transform::LatentKeys, _) => layout.expansion.keys(&entry.tensor(name)?)?,
        (Transform::LatentValues, _) => layout.expansion.values(&entry.tensor(name)?)?,
        (Transform::Transposed(_), _) => entry.tensor(name)?.transposed(),
        _ => entry.tensor(name)?,
    };
    let is_vector = entry.shape.len() == 1 || stored.name.ends_with(".bias");
    let tensor = layout.arrange_inputs(transform, layout.arrange_outputs(transform, stored, is_vector)?)?;
    // A delta net's own norm is the one without an offset.
    let is_norm =
        KeyPatterns("*norm.weight *.ple_norm_*").matches(&tensor.name) && !tensor.name.ends_with(".ssm_norm.weight");
    Some(match transform {
        Transform::Decay(_) => tensor.mapped(|logarithm| -libm::expf(logarithm)),
        Transform::StackedKernel(_) => Tensor { rows: 1, stack: tensor.rows, ..tensor.mapped(|value| value) },
        Transform::PlusOne => tensor.mapped(|weight| weight + 1.0),
        Transform::AsStored => tensor,
        Transform::Widened => tensor.mapped(|value| value),
        _ if is_norm && layout.family.offsets_norms => tensor.mapped(|weight| weight + 1.0),
        _ if tensor.needs_full_precision() => tensor.mapped(|value| value),
        _ => tensor,
    })
}

fn stacked(name: String, mut experts: Vec<(usize, &Entry)>) -> Option<Tensor> {
    experts.sort_by_key(|&(expert, _)| expert);
    let first = experts.first()?.1;
    let mut locations = Vec::new();
    let mut planes = Vec::new();
    for (index, &(expert, entry)) in experts.iter().enumerate() {
        let alike = entry.shape.len() == 2 && entry.shape == first.shape && entry.kind == first.kind;
        match Some(&entry.source).filter(|_| alike && index == expert)? {
            Source::Whole(location) => locations.push(*location),
            Source::Planes(own) => planes.extend_from_slice(own),
            _ => return None,
        }
    }
    let source =
        if first.kind.is_quantized() { Source::Planes(planes.into()) } else { Source::Matrices(locations.into()) };
    Some(Tensor { stack: experts.len(), source, ..first.tensor(name)? })
}

/// GGUF says that the embedding is tied by having no output matrix. A tied folder may hold either name, or both.
/// If it holds both and they differ, transformers leaves them untied.
fn tie(folder: &Path, shards: &[Shard], tied: bool, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    let find = |name: &str| tensors.iter().position(|tensor| tensor.name == name);
    match (tied, find(EMBEDDING), find(OUTPUT)) {
        (true, Some(embedding), Some(output)) => {
            let same = |one: &[f32], other: &[f32]| one == other;
            if all_rows_match((shards, &tensors[embedding]), (shards, &tensors[output]), same)? {
                tensors.remove(output);
            }
        }
        (true, None, Some(output)) => tensors[output].name = EMBEDDING.into(),
        (false, _, None) => {
            let cause = "there is no lm_head.weight, and config.json does not set tie_word_embeddings";
            return Err(Error::refused(folder, cause, "use a model that generates text, with all of its files"));
        }
        _ => {}
    }
    Ok(())
}
