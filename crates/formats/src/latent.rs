//! The matrix with which latent attention expands its latent into keys and values. Attention runs on the latent itself,
//! so the view has two stacks in its place, with a matrix for each head: one that takes a query to the latent's space,
//! and one that takes a result out of it.

use crate::{Error, Settings, Tensor};

/// The rows of one head in that matrix: those of its key, and then those of its value.
#[derive(Clone, Copy)]
pub(crate) struct Expansion {
    pub heads: usize,
    pub value_size: usize,
}

impl Expansion {
    /// `attn_k_b`, or `None` if the rows do not fit. Blocks cannot be transposed, so quantized weights become F32.
    pub fn keys(self, whole: &Tensor) -> Option<Tensor> {
        let by_head = self.by_head(whole)?;
        Some(by_head.rows_of(by_head.rows, 0..by_head.rows - self.value_size).transposed())
    }

    /// `attn_v_b`, or `None` if the rows do not fit.
    pub fn values(self, whole: &Tensor) -> Option<Tensor> {
        let by_head = self.by_head(whole)?;
        Some(by_head.rows_of(by_head.rows, by_head.rows - self.value_size..by_head.rows))
    }

    fn by_head(self, whole: &Tensor) -> Option<Tensor> {
        let rows = whole.rows.checked_div(self.heads)?;
        let fits = whole.stack == 1 && whole.rows == rows * self.heads && (1..rows).contains(&self.value_size);
        fits.then(|| whole.stacked(self.heads))
    }
}

/// Gives an early GGUF file of DeepSeek the settings and the tensors of a later one. Its settings describe the expanded
/// heads, and it has `attn_kv_b`, which some converters put beside the two stacks.
pub(crate) fn translate_early(settings: &mut Settings, tensors: &mut Vec<Tensor>) -> Result<(), Error> {
    let count = |key| settings.architecture_count(key).map(|count| count.and_then(|it| u16::try_from(it).ok()));
    if settings.string("general.architecture")? != Some("deepseek2") || count("attention.key_length_mla")?.is_some() {
        return Ok(());
    }
    let (Some(heads), Some(key_size), Some(value_size), Some(rank), Some(rotary)) = (
        count("attention.head_count")?,
        count("attention.key_length")?,
        count("attention.value_length")?,
        count("attention.kv_lora_rank")?,
        count("rope.dimension_count")?,
    ) else {
        return Ok(());
    };
    for (key, value) in [
        ("head_count_kv", 1),
        ("key_length", u32::from(rank) + u32::from(rotary)),
        ("value_length", rank.into()),
        ("key_length_mla", key_size.into()),
        ("value_length_mla", value_size.into()),
    ] {
        settings.insert(format!("deepseek2.attention.{key}"), value);
    }

    let expansion = Expansion { heads: heads.into(), value_size: value_size.into() };
    let has_stacks = tensors.iter().any(|tensor| tensor.name.ends_with(".attn_k_b.weight"));
    for whole in std::mem::take(tensors) {
        let Some(layer) = whole.name.strip_suffix("attn_kv_b.weight") else {
            tensors.push(whole);
            continue;
        };
        // Of a matrix that does not fit its settings, the model reports that the stacks are missing.
        let stacks = [("attn_k_b", expansion.keys(&whole)), ("attn_v_b", expansion.values(&whole))];
        let named =
            |(name, stack): (&str, Option<Tensor>)| Some(Tensor { name: format!("{layer}{name}.weight"), ..stack? });
        tensors.extend(stacks.into_iter().filter(|_| !has_stacks).filter_map(named));
    }
    Ok(())
}
