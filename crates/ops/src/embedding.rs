//! The tables that turn tokens into a graph's input. The host reads them, a few rows a token, so they take no tier's room.

use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Embedding {
    pub name: String,
    /// The table's columns of the input. Those that a token's rows do not fill are zeros.
    pub width: usize,
    pub vocabulary: usize,
    /// Multiplies each row.
    pub scale: f32,
    /// Without this, a token reads the row of its id.
    pub ngrams: Option<NgramHash>,
}

/// Gives a token several rows of a table, by hashes of its id together with the ids before it.
#[derive(Clone, Debug)]
pub struct NgramHash {
    /// One for the token's own id, and one for each id before it.
    pub multipliers: Vec<u64>,
    /// Each head's rows of the table. Each length of n-gram, from 2 on, has as many heads.
    pub heads: Vec<Range<usize>>,
    /// Stands for every id before the last of its kind, and before the start.
    pub separator: u32,
}

impl Embedding {
    pub fn new(name: String, width: usize, vocabulary: usize) -> Self {
        Self { name, width, vocabulary, scale: 1.0, ngrams: None }
    }

    pub fn rows_a_token(&self) -> usize {
        self.ngrams.as_ref().map_or(1, |ngrams| ngrams.heads.len())
    }

    /// The rows that a token reads, in order. `before` gives the ids before it, from the nearest.
    pub fn rows(&self, id: u32, before: impl Iterator<Item = u32>) -> Vec<usize> {
        let Some(NgramHash { multipliers, heads, separator }) = &self.ngrams else { return vec![id as usize] };
        let before = before.take_while(|id| id != separator).chain(std::iter::repeat(*separator));
        let mut hash = u64::from(id).wrapping_mul(multipliers[0]);
        let mut rows = Vec::with_capacity(heads.len());
        for ((id, multiplier), heads) in
            before.zip(&multipliers[1..]).zip(heads.chunks(heads.len() / (multipliers.len() - 1)))
        {
            hash ^= u64::from(id).wrapping_mul(*multiplier);
            rows.extend(heads.iter().map(|head| head.start + (hash % head.len() as u64) as usize));
        }
        rows
    }
}
