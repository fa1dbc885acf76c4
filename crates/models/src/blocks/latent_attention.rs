//! Multi-head latent attention (MLA), in its absorbed form.
//!
//! Every head's key and value are linear in one *latent* for each position. So the key's matrix is applied to the
//! query, and the value's to the result, and all heads attend over the latent itself, which is all that is cached.

use outcore_ops::{Graph, Heads, Norm, Rope, Value, layout};

use super::{Linear, RmsNorm, matmul_all};
use crate::Error;
use crate::source::Source;

/// The matrix that makes the latent, and then the rotary part of the key.
const KV_A: &str = "attn_kv_a_mqa";
/// Real models have up to 128 heads, of up to 256 values.
const MAX_HEADS: usize = 1024;
const MAX_HEAD_SIZE: usize = 4096;

pub(crate) struct LatentAttention<'a> {
    layer: Source<'a>,
    pub heads: usize,
    /// The values of a latent.
    pub rank: usize,
    /// The values of a key that RoPE turns, which come from no latent. There may be none.
    pub rotary: usize,
    /// The values of a whole key, and of a value, as the model was trained with them.
    key_size: usize,
    value_size: usize,
    /// Of the norms of the latent and of the low-rank query, if it is not the model's.
    epsilon: Option<f32>,
}

/// What attention takes, for each token.
pub(crate) struct Projections {
    /// After its norm, if the model has one.
    pub low_rank_query: Option<Value>,
    /// For each head, as many values as the latent has.
    pub queries: Value,
    /// After its norm.
    pub latent: Value,
    /// The rotary parts of each head's query, and of the one key.
    pub rotary: Option<[Value; 2]>,
}

impl<'a> LatentAttention<'a> {
    pub fn load(layer: &Source<'a>) -> Result<Self, Error> {
        let rank = layer.count("attention.kv_lora_rank", layout::BLOCK..=Heads::MAX_SIZE)?;
        let rotary = layer.count("attention.key_length", rank..=rank + rank.min(Heads::MAX_ROTARY))? - rank;
        layer.optional_count("attention.value_length", rank..=rank)?;
        layer.optional_count("attention.head_count_kv", 1..=1)?;
        Ok(Self {
            layer: *layer,
            heads: layer.count("attention.head_count", 1..=MAX_HEADS)?,
            rank,
            rotary,
            key_size: layer.count("attention.key_length_mla", rotary + 1..=MAX_HEAD_SIZE)?,
            value_size: layer.count("attention.value_length_mla", 1..=MAX_HEAD_SIZE)?,
            epsilon: None,
        })
    }

    pub fn with_epsilon(self, epsilon: f32) -> Self {
        Self { epsilon: Some(epsilon), ..self }
    }

    /// What usually multiplies the scores.
    pub fn scale(&self) -> f32 {
        1.0 / (self.key_size as f32).sqrt()
    }

    /// The whole block, in which each query sees every earlier position. `x` has been normalized.
    pub fn apply(&self, graph: &mut Graph, rope: Rope, scale: f32, x: Value) -> Result<Value, Error> {
        let Projections { queries, latent, rotary, .. } = self.project(graph, x)?;
        let Some([rotary_queries, rotary_key]) = rotary.filter(|_| rope.width() == self.rotary) else {
            return Err(Error::Unsupported(format!("RoPE over {} of {} rotary values", rope.width(), self.rotary)));
        };
        let heads = Heads::over_latent(self.heads, self.rank, self.rotary, graph.rope(rope), scale);
        let attended = graph.attend_latent([queries, rotary_queries], [latent, rotary_key], heads);
        self.output(graph, attended)
    }

    /// All that comes before attention. `x` has been normalized.
    pub fn project(&self, graph: &mut Graph, x: Value) -> Result<Projections, Error> {
        let Self { ref layer, heads, rank, rotary, key_size, .. } = *self;
        let width = layer.width()?;
        let query_rank = layer.optional_count("attention.q_lora_rank", 0..=Norm::MAX_WIDTH)?.filter(|&rank| rank > 0);
        let mut linears = match rotary {
            0 => vec![Linear::load(layer, KV_A, width, rank)?],
            _ => Linear::split(layer, KV_A, [(KV_A, rank), (KV_A, rotary)], [width, 1])?.into(),
        };
        let key_parts = linears.len();
        match query_rank {
            Some(query_rank) => linears.push(Linear::load(layer, "attn_q_a", width, query_rank)?),
            None => linears.extend(self.query_parts("attn_q", width)?),
        }
        let query_up = query_rank.map(|rank| self.query_parts("attn_q_b", rank)).transpose()?;
        let absorbing = Linear::grouped(layer, "attn_k_b", key_size - rotary, rank, heads)?;
        // This refuses a rank that no matrix can take, before a norm meets it.
        self.expanding()?;

        let mut keys = matmul_all(graph, linears, x, None);
        let mut queries = keys.split_off(key_parts);
        let latent = self.normed(graph, "attn_kv_a_norm", keys[0])?;
        let mut low_rank_query = None;
        if let Some(query_up) = query_up {
            let normed = self.normed(graph, "attn_q_a_norm", queries[0])?;
            low_rank_query = Some(normed);
            queries = matmul_all(graph, query_up, normed, None);
        }
        let rotary = (rotary > 0).then(|| [queries[1], keys[1]]);
        Ok(Projections { low_rank_query, queries: absorbing.apply(graph, queries[0]), latent, rotary })
    }

    /// All that comes after attention, which has given each head a weighted sum of latents.
    pub fn output(&self, graph: &mut Graph, attended: Value) -> Result<Value, Error> {
        let output = Linear::load(&self.layer, "attn_output", self.heads * self.value_size, self.layer.width()?)?;
        let values = self.expanding()?.apply(graph, attended);
        Ok(output.apply(graph, values))
    }

    fn expanding(&self) -> Result<Linear, Error> {
        Linear::grouped(&self.layer, "attn_v_b", self.rank, self.value_size, self.heads)
    }

    /// The rows of every query head that meet the latent, and then any that are rotary.
    fn query_parts(&self, name: &str, inputs: usize) -> Result<Vec<Linear>, Error> {
        let matrix = self.layer.matrix(name, inputs, self.heads * self.key_size)?;
        let cut = self.key_size - self.rotary;
        let parts = [0..cut, cut..self.key_size].into_iter().filter(|part| !part.is_empty());
        Ok(parts.map(|part| Linear { matrix: matrix.rows_of(self.key_size, part), bias: None }).collect())
    }

    fn normed(&self, graph: &mut Graph, name: &str, x: Value) -> Result<Value, Error> {
        let norm = RmsNorm::load(&self.layer, name, graph.shape(x).width)?;
        Ok(RmsNorm { epsilon: self.epsilon.unwrap_or(norm.epsilon), ..norm }.apply(graph, x))
    }
}
