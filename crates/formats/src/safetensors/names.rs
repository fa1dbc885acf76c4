//! From transformers' tensors to GGUF's: their names, the order of their rows, and how experts are stacked.

use std::collections::BTreeMap;
use std::path::Path;

use super::config::{Config, USE_ANOTHER};
use super::header::Entry;
use crate::order::Order;
use crate::tensor::{Place, Source};
use crate::{BlockType, Error, Tensor};

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
/// The largest models have about 500 experts in a layer.
const MAX_EXPERTS: usize = 4096;

/// What a stored tensor becomes. The names lack their layer before them, and `.weight` after.
enum Role {
    Plain(&'static str),
    /// A projection that RoPE turns.
    Rotated(&'static str),
    /// One matrix of a stack.
    Expert(&'static str, usize),
    /// A stack whose matrices each have the gate's rows and then the up projection's.
    GateAndUp,
    /// A table that older files carry, and that follows from the settings.
    Derived,
}

fn model_role(stem: &str) -> Option<Role> {
    Some(Role::Plain(match stem {
        "embed_tokens" => "token_embd",
        "norm" => "output_norm",
        "lm_head" => "output",
        _ => return None,
    }))
}

fn layer_role(stem: &str) -> Option<Role> {
    let mixer = stem.strip_prefix("mlp.").or_else(|| stem.strip_prefix("block_sparse_moe."));
    Some(match mixer.unwrap_or(stem) {
        "input_layernorm" => Role::Plain("attn_norm"),
        "post_attention_layernorm" => Role::Plain("ffn_norm"),
        "self_attn.q_proj" => Role::Rotated("attn_q"),
        "self_attn.k_proj" => Role::Rotated("attn_k"),
        "self_attn.v_proj" => Role::Plain("attn_v"),
        "self_attn.o_proj" => Role::Plain("attn_output"),
        "self_attn.q_norm" => Role::Plain("attn_q_norm"),
        "self_attn.k_norm" => Role::Plain("attn_k_norm"),
        "self_attn.rotary_emb.inv_freq" => Role::Derived,
        "gate_proj" => Role::Plain("ffn_gate"),
        "up_proj" => Role::Plain("ffn_up"),
        "down_proj" => Role::Plain("ffn_down"),
        "gate" | "router" | "router.layer" => Role::Plain("ffn_gate_inp"),
        "input_linear" | "experts.gate_up_proj" => Role::GateAndUp,
        "output_linear" | "experts.down_proj" => Role::Plain("ffn_down_exps"),
        other => match numbered(other, "experts.")? {
            (expert, "gate_proj") => Role::Expert("ffn_gate_exps", expert),
            (expert, "up_proj") => Role::Expert("ffn_up_exps", expert),
            (expert, "down_proj") => Role::Expert("ffn_down_exps", expert),
            _ => return None,
        },
    })
}

/// Splits `PREFIX7.rest` into 7 and `rest`.
fn numbered<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (number, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// A stored tensor's layer, if it has one, and its role.
fn role(name: &str) -> Option<(Option<usize>, Role)> {
    let name = name.strip_prefix("model.").unwrap_or(name);
    let stem = name.strip_suffix(".weight").unwrap_or(name);
    match numbered(stem, "layers.") {
        Some((layer, stem)) => Some((Some(layer), layer_role(stem)?)),
        None => Some((None, model_role(stem)?)),
    }
}

pub(super) fn convert(folder: &Path, config: &Config, entries: Vec<Entry>) -> Result<Vec<Tensor>, Error> {
    let mut tensors = Vec::new();
    let mut stacks: BTreeMap<String, Vec<(usize, &Entry)>> = BTreeMap::new();
    for entry in &entries {
        let (layer, role) = role(&entry.name).ok_or_else(|| {
            Error::refused(
                folder,
                format!("outcore has no use for the tensor {}, so it would answer wrongly", entry.name),
                USE_ANOTHER,
            )
        })?;
        let name = |stem: &str| layer.map_or_else(|| format!("{stem}.weight"), |n| format!("blk.{n}.{stem}.weight"));
        let misshapen =
            || Error::damaged(folder, format!("the tensor {} cannot have the shape {:?}", entry.name, entry.shape));
        let whole = |stem: &str| as_stored(name(stem), entry).ok_or_else(misshapen);
        match role {
            Role::Rotated(stem) if config.family.interleaves_heads => {
                tensors.push(interleaved(whole(stem)?, config.head_size as usize).ok_or_else(misshapen)?);
            }
            Role::Plain(stem) | Role::Rotated(stem) => tensors.push(widened(whole(stem)?, entry.place)),
            Role::Expert(stem, expert) => stacks.entry(name(stem)).or_default().push((expert, entry)),
            Role::GateAndUp => {
                for (index, stem) in ["ffn_gate_exps", "ffn_up_exps"].into_iter().enumerate() {
                    tensors.push(half(whole(stem)?, entry.place, index).ok_or_else(misshapen)?);
                }
            }
            Role::Derived => {}
        }
    }
    for (name, experts) in stacks {
        let cause = format!("the experts of {name} are not all there, or differ in shape or type");
        tensors.push(stacked(name, experts).ok_or_else(|| Error::damaged(folder, cause))?);
    }
    tie(folder, config, &mut tensors)?;
    // Layer by layer, whatever the shards, so that one model always converts to the same file.
    tensors.sort_by_cached_key(|tensor| (numbered(&tensor.name, "blk.").map(|(layer, _)| layer), tensor.name.clone()));
    Ok(tensors)
}

fn as_stored(name: String, entry: &Entry) -> Option<Tensor> {
    let (stack, rows, columns) = match entry.shape[..] {
        [columns] => (1, 1, columns),
        [rows, columns] => (1, rows, columns),
        [stack, rows, columns] if stack <= MAX_EXPERTS => (stack, rows, columns),
        _ => return None,
    };
    Some(Tensor { name, kind: entry.kind, columns, rows, stack, source: Source::Whole(entry.place) })
}

fn widened(tensor: Tensor, place: Place) -> Tensor {
    if !tensor.needs_full_precision() {
        return tensor;
    }
    Tensor { kind: BlockType::F32, source: Source::Converted { place, stored: tensor.kind }, ..tensor }
}

fn interleaved(tensor: Tensor, head_rows: usize) -> Option<Tensor> {
    let order = Order::Transposed { skip: 0, outer: 2, inner: head_rows / 2, cell: 1 };
    tensor.rows.is_multiple_of(head_rows).then(|| tensor.with_rows(order))
}

/// The first or second half of the rows of each matrix.
fn half(fused: Tensor, place: Place, index: usize) -> Option<Tensor> {
    let bytes = fused.rows / 2 * fused.row_bytes();
    let places =
        (0..fused.stack).map(|matrix| Place { offset: place.offset + ((2 * matrix + index) * bytes) as u64, ..place });
    let source = Source::Matrices(places.collect());
    fused.rows.is_multiple_of(2).then_some(Tensor { rows: fused.rows / 2, source, ..fused })
}

fn stacked(name: String, mut experts: Vec<(usize, &Entry)>) -> Option<Tensor> {
    experts.sort_by_key(|&(expert, _)| expert);
    let first = experts.first()?.1;
    let alike = |entry: &Entry| entry.shape.len() == 2 && entry.shape == first.shape && entry.kind == first.kind;
    if !experts.iter().enumerate().all(|(index, &(expert, entry))| index == expert && alike(entry)) {
        return None;
    }
    let source = Source::Matrices(experts.iter().map(|(_, entry)| entry.place).collect());
    Some(Tensor { stack: experts.len(), source, ..as_stored(name, first)? })
}

/// GGUF says that the embedding is tied by having no output matrix. A tied folder may hold either name, or both.
fn tie(folder: &Path, config: &Config, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    let find = |name: &str| tensors.iter().position(|tensor| tensor.name == name);
    match (config.tied, find(EMBEDDING), find(OUTPUT)) {
        (true, Some(_), Some(output)) => drop(tensors.remove(output)),
        (true, None, Some(output)) => tensors[output].name = EMBEDDING.into(),
        (false, _, None) => {
            let cause = "there is no lm_head.weight, and config.json does not set tie_word_embeddings";
            return Err(Error::refused(folder, cause, "use a model that generates text, with all of its files"));
        }
        _ => {}
    }
    Ok(())
}
