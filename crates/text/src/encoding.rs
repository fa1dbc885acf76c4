//! The ids of a text, as its words are merged one by one within a limit on memory.

use std::collections::HashMap;
use std::ops::Range;

use crate::Error;

/// What merging takes for each byte of a word: its symbols, the heap of their pairs, and its tokens.
const MERGE_BYTES_PER_BYTE: usize = 160;
/// How many words are cached, and the longest of them. The `tokenizers` crate's own cache is turned off, since it grows
/// to 80 MiB on each thread and never shrinks.
const MAX_CACHED_WORDS: usize = 3500;
const MAX_CACHED_LENGTH: usize = 24;
/// What each cached word takes, with its entry in a table that has just grown.
const CACHED_WORD_BYTES: usize = 160;

pub(crate) struct Encoding {
    pub ids: Vec<u32>,
    /// Where the ids of a word that came before are.
    cache: HashMap<Box<str>, Range<usize>>,
    /// The most bytes that the encoding may hold.
    memory: usize,
}

impl Encoding {
    pub fn within(memory: usize) -> Self {
        Self { ids: Vec::new(), cache: HashMap::new(), memory }
    }

    /// Fails unless `working` bytes fit beside what the encoding holds.
    pub fn check_room(&self, working: usize) -> Result<(), Error> {
        // A list that grows is copied.
        let needed = working + 2 * size_of_val(&self.ids[..]) + CACHED_WORD_BYTES * self.cache.len();
        if needed <= self.memory { Ok(()) } else { Err(Error::Memory { needed }) }
    }

    /// Appends the ids of `word`. `merge` appends them for a word that has not come before.
    pub fn add(
        &mut self,
        word: &str,
        merge: impl FnOnce(&mut Vec<u32>) -> tokenizers::Result<()>,
    ) -> Result<(), Error> {
        self.check_room(MERGE_BYTES_PER_BYTE * word.len())?;
        if let Some(earlier) = self.cache.get(word) {
            self.ids.extend_from_within(earlier.clone());
            return Ok(());
        }
        let start = self.ids.len();
        merge(&mut self.ids).map_err(Error::damaged)?;
        if word.len() <= MAX_CACHED_LENGTH && self.cache.len() < MAX_CACHED_WORDS {
            self.cache.insert(word.into(), start..self.ids.len());
        }
        Ok(())
    }
}
