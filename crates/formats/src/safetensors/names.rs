//! Converts transformers' names to GGUF's, and how each tensor is arranged there. Models and adapters share this.

use super::families::Family;
use crate::latent::Expansion;
use crate::selection::Selection;
use crate::{KeyPatterns, Settings, Tensor};
use Transform::{Half, Rotated, Same};

/// A stored name and GGUF's, without their layer before and `.weight` or `.bias` after. A stored tensor that is listed
/// twice becomes two.
pub(super) struct TensorName {
    stored: &'static str,
    gguf: &'static str,
    transform: Transform,
}

pub(super) const fn rename(stored: &'static str, gguf: &'static str, transform: Transform) -> TensorName {
    TensorName { stored, gguf, transform }
}

/// What happens to a tensor. Its outputs are its rows, or the values of a vector or bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Transform {
    Same,
    /// A norm to whose weights the model adds one, in a family where not all do.
    PlusOne,
    /// A projection that RoPE rotates.
    Rotated,
    /// The first or second half of the outputs.
    Half(usize),
    /// The even or odd outputs.
    Alternate(usize),
    /// The queries, keys or values, from groups that each have the three for one KV head.
    Grouped(usize),
    /// A delta net's value heads, which are stored by key head. In GGUF, head `h` uses key head `h` mod their number.
    Tiled,
    /// As `Tiled`, for outputs that follow those of the queries and keys.
    TiledAfterKeys,
    /// As `Tiled`, for inputs.
    TiledInputs,
    /// A delta net's queries, keys and values, or their gates, from groups that each have the four for one key head.
    ByKeyHead(usize),
    /// A vector that GGUF has as a matrix of one column, under a name with no ending.
    Column,
    /// A vector that GGUF has as a matrix, with a row for each of a recurrent layer's key heads.
    RowForEachKeyHead,
    /// One of three equal parts of the outputs.
    Third(usize),
    /// A convolution of shape [channel, 1, tap], and what happens to its channels.
    Kernel(&'static Transform),
    /// As `Kernel`, where GGUF has a matrix of one row for each channel.
    StackedKernel(&'static Transform),
    /// Logarithms of rates, which become negative rates.
    Decay(&'static Transform),
    /// The two stacks that [`Expansion`] makes of one matrix.
    LatentKeys,
    LatentValues,
    /// All outputs but those of the last index head, and those.
    IndexQueries,
    IndexKeys,
    /// The stored type, for a matrix that other families have as F32.
    AsStored,
    /// F32, for a matrix that other families have as it is stored.
    Widened,
    /// Matrices that are stored with a row for each input.
    Transposed(&'static Transform),
}

const NAMES: &[TensorName] = &[
    rename("embed_tokens", "token_embd", Same),
    rename("norm", "output_norm", Same),
    rename("lm_head", "output", Same),
    rename("input_layernorm", "attn_norm", Same),
    rename("post_attention_layernorm", "ffn_norm", Same),
    rename("self_attn.q_proj", "attn_q", Rotated),
    rename("self_attn.k_proj", "attn_k", Rotated),
    rename("self_attn.v_proj", "attn_v", Same),
    rename("self_attn.o_proj", "attn_output", Same),
    rename("self_attn.q_norm", "attn_q_norm", Same),
    rename("self_attn.k_norm", "attn_k_norm", Same),
    rename("gate_proj", "ffn_gate", Same),
    rename("up_proj", "ffn_up", Same),
    rename("down_proj", "ffn_down", Same),
    rename("gate", "ffn_gate_inp", Same),
    rename("router", "ffn_gate_inp", Same),
    rename("router.layer", "ffn_gate_inp", Same),
    rename("input_linear", "ffn_gate_exps", Half(0)),
    rename("input_linear", "ffn_up_exps", Half(1)),
    rename("output_linear", "ffn_down_exps", Same),
    rename("experts.gate_up_proj", "ffn_gate_exps", Half(0)),
    rename("experts.gate_up_proj", "ffn_up_exps", Half(1)),
    rename("experts.gate_proj", "ffn_gate_exps", Same),
    rename("experts.up_proj", "ffn_up_exps", Same),
    rename("experts.down_proj", "ffn_down_exps", Same),
];

/// A multi-token block that is stored as one more layer, as DeepSeek V3's is.
pub(super) const NEXT_LAYER_NAMES: &[TensorName] = &[
    rename("eh_proj", "nextn.eh_proj", Same),
    rename("enorm", "nextn.enorm", Same),
    rename("hnorm", "nextn.hnorm", Same),
    rename("shared_head.norm", "nextn.shared_head_norm", Same),
    rename("shared_head.head", "nextn.shared_head_head", Same),
    rename(LAYER_EMBEDDING, "nextn.embed_tokens", Same),
];
/// Stands for `embed_tokens` within a layer, since the model's own table has that name too.
const LAYER_EMBEDDING: &str = "layer.embed_tokens";

/// The parts of a multimodal model that text never passes through.
const TOWERS: [&str; 10] = [
    "vision_tower.",
    "vision_embedder.",
    "visual.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "vision_adapter.",
    "vision_projection.",
    "mm_projector.",
];

/// One of the tensors that a stored one becomes, or becomes part of.
pub(super) struct Target {
    pub name: String,
    pub transform: Transform,
    /// The index in the stack, where each expert is stored on its own.
    pub expert: Option<usize>,
}

/// Whether the view has a use for a stored tensor. Older files carry a table for RoPE that follows from the settings,
/// and a drafter's `t2d` follows from its `d2t`.
pub(super) fn is_wanted(name: &str) -> bool {
    !KeyPatterns("*.rotary_emb.inv_freq t2d").matches(name)
        && !TOWERS.iter().any(|tower| unwrapped(name).starts_with(tower))
}

/// The layer of the multi-token block that a stored tensor is a sign of. The block may follow the model's `layers`.
pub(super) fn mtp_layer(name: &str, layers: usize) -> Option<usize> {
    match numbered(unwrapped(name), "layers.") {
        Some((layer, "eh_proj.weight")) => layer.checked_sub(layers),
        _ => numbered(unwrapped(name), "mtp.layers.").map(|(layer, _)| layer),
    }
}

/// Multimodal models nest these two in either order.
pub(super) fn unwrapped(mut name: &str) -> &str {
    while let Some(rest) = name.strip_prefix("model.").or_else(|| name.strip_prefix("language_model.")) {
        name = rest;
    }
    name
}

/// Splits `PREFIX7.rest` into 7 and `rest`.
pub(super) fn numbered<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (number, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// What the arrangement depends on. These sizes come from GGUF's settings, because an adapter's base may be a GGUF
/// file.
pub(super) struct Layout {
    pub family: &'static Family,
    /// The layers before the multi-token prediction block.
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    index_head_size: usize,
    pub delta_key_heads: usize,
    delta_value_heads: usize,
    delta_key_size: usize,
    pub expansion: Expansion,
}

impl Layout {
    pub fn new(family: &'static Family, settings: &Settings) -> Self {
        // Counts that are absent, or that differ by layer, do not matter to their family. Nothing fits a count of 0.
        let count = |key| settings.architecture_count(key).ok().flatten().filter(|&count| count < 1 << 20);
        let or_zero = |key| count(key).unwrap_or(0);
        let heads = or_zero("attention.head_count");
        Self {
            family,
            layers: or_zero("block_count").saturating_sub(or_zero("nextn_predict_layers")),
            heads,
            kv_heads: count("attention.head_count_kv").unwrap_or(heads),
            head_size: count("attention.key_length").or(or_zero("embedding_length").checked_div(heads)).unwrap_or(0),
            index_head_size: or_zero("attention.indexer.key_length"),
            delta_key_heads: or_zero("ssm.group_count"),
            delta_value_heads: or_zero("ssm.time_step_rank"),
            delta_key_size: or_zero("ssm.state_size"),
            expansion: Expansion { heads, value_size: or_zero("attention.value_length_mla") },
        }
    }

    /// The tensors that a `stored` name becomes. There are none for a name that the family does not have.
    pub fn targets(&self, stored: &str) -> Vec<Target> {
        let name = &*(self.family.plain_name)(unwrapped(stored));
        let (stem, suffix) = match name.strip_suffix(".bias") {
            Some(stem) => (stem, ".bias"),
            None => (name.strip_suffix(".weight").unwrap_or(name), ".weight"),
        };
        let (layer, stem) = match (numbered(stem, "layers."), numbered(stem, "mtp.layers.")) {
            (Some((layer, "embed_tokens")), _) => (Some(layer), LAYER_EMBEDDING),
            (Some((layer, stem)), _) => (Some(layer), stem),
            (_, Some((layer, stem))) => (Some(self.layers.saturating_add(layer)), stem),
            _ => (stem.starts_with("mtp.").then_some(self.layers), stem),
        };
        let stem = stem.strip_prefix("mlp.").or_else(|| stem.strip_prefix("block_sparse_moe.")).unwrap_or(stem);
        let (expert, stem) = match numbered(stem, "experts.") {
            Some((expert, part)) => (Some(expert), format!("experts.{part}")),
            None => (None, stem.into()),
        };
        let table =
            self.family.names.iter().chain([&NAMES]).find(|table| table.iter().any(|entry| entry.stored == stem));
        let entries = table.into_iter().flat_map(|table| table.iter()).filter(|entry| entry.stored == stem);
        let block = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let target = |&TensorName { gguf: own, transform, .. }: &TensorName| {
            let complete = matches!(transform, Transform::Decay(_) | Transform::Column)
                || KeyPatterns("*.bias *.scale *_conv_base d2t").matches(own);
            Target { name: format!("{block}{own}{}", if complete { "" } else { suffix }), transform, expert }
        };
        entries.map(target).collect()
    }

    /// `tensor` with its outputs as GGUF has them, or `None` if their number does not fit.
    pub fn arrange_outputs(&self, transform: Transform, tensor: Tensor, are_columns: bool) -> Option<Tensor> {
        let selections = self.output_selections(transform, if are_columns { tensor.columns } else { tensor.rows })?;
        let apply = if are_columns { Tensor::with_columns } else { Tensor::with_rows };
        Some(selections.into_iter().fold(tensor, |tensor, selection| apply(&tensor, selection)))
    }

    /// As [`Self::arrange_outputs`], for the tensor's inputs.
    pub fn arrange_inputs(&self, transform: Transform, tensor: Tensor) -> Option<Tensor> {
        if transform == Transform::TiledInputs {
            Some(tensor.with_columns(self.tiled(0, tensor.columns)?))
        } else {
            Some(tensor)
        }
    }

    fn output_selections(&self, transform: Transform, outputs: usize) -> Option<Vec<Selection>> {
        // With its halves interleaved, a head has the two values that RoPE rotates together side by side.
        let halves = Selection::Transposed { skip: 0, outer: 2, inner: self.head_size / 2, cell: 1 };
        let whole_heads = || exactly(self.head_size, 2).and(exactly(outputs, self.head_size));
        Some(match transform {
            Rotated if self.family.interleaves_heads => whole_heads().map(|_| vec![halves])?,
            Same | Rotated | Transform::PlusOne | Transform::TiledInputs => vec![],
            Transform::AsStored | Transform::Widened => vec![],
            Transform::IndexQueries | Transform::IndexKeys => {
                let queries =
                    (exactly(outputs, self.index_head_size).filter(|&heads| heads > 1)? - 1) * self.index_head_size;
                let part = if transform == Transform::IndexKeys { queries..outputs } else { 0..queries };
                vec![Selection::Part { period: outputs, part }]
            }
            Half(index) => {
                let half = exactly(outputs, 2)?;
                vec![Selection::Part { period: outputs, part: index * half..(index + 1) * half }]
            }
            Transform::Alternate(index) => {
                exactly(outputs, 2).map(|_| vec![Selection::Part { period: 2, part: index..index + 1 }])?
            }
            Transform::Grouped(index) => {
                let queries = exactly(self.heads, self.kv_heads)?;
                whole_heads().filter(|&heads| heads == self.heads + 2 * self.kv_heads)?;
                let starts = [0, queries, queries + 1, queries + 2].map(|head| head * self.head_size);
                let part = Selection::Part { period: starts[3], part: starts[index]..starts[index + 1] };
                if index < 2 { vec![part, halves] } else { vec![part] }
            }
            Transform::LatentKeys | Transform::LatentValues => vec![],
            Transform::Column | Transform::RowForEachKeyHead => vec![],
            Transform::Tiled => vec![self.tiled(0, outputs)?],
            Transform::TiledAfterKeys => vec![self.tiled(2 * self.delta_key_heads * self.delta_key_size, outputs)?],
            Transform::ByKeyHead(index) => {
                vec![Selection::delta_net_inputs(outputs, self.delta_key_heads, self.delta_key_size)?[index].clone()]
            }
            Transform::Third(index) => {
                let third = exactly(outputs, 3)?;
                vec![Selection::Part { period: outputs, part: index * third..(index + 1) * third }]
            }
            Transform::Kernel(&transform)
            | Transform::StackedKernel(&transform)
            | Transform::Decay(&transform)
            | Transform::Transposed(&transform) => self.output_selections(transform, outputs)?,
        })
    }

    fn tiled(&self, skip: usize, total: usize) -> Option<Selection> {
        let inner = exactly(self.delta_value_heads, self.delta_key_heads)?;
        let cell = exactly(total.checked_sub(skip)?, self.delta_value_heads)?;
        Some(Selection::Transposed { skip, outer: self.delta_key_heads, inner, cell })
    }
}

/// The quotient, if it is whole and not 0.
fn exactly(total: usize, size: usize) -> Option<usize> {
    (total > 0 && total.is_multiple_of(size)).then(|| total / size)
}
