//! The sealed pages that the disk cache has yet to take, in the order in which they should count as used.

use std::collections::{BTreeMap, HashMap};

use outcore_memory::Key;

/// A page's place in the queue. It gets a later one if it is used again while it waits.
#[derive(Clone, Copy)]
pub(super) struct Waiting {
    turn: u64,
    pub key: Key,
}

#[derive(Default)]
pub(super) struct Backlog {
    queue: BTreeMap<u64, Key>,
    turns: HashMap<Key, u64>,
    next_turn: u64,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.turns.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = Waiting> {
        self.queue.iter().map(|(&turn, &key)| Waiting { turn, key })
    }

    /// Puts each key at the end. Those at the front go if more than `most` then wait.
    pub fn extend(&mut self, keys: impl Iterator<Item = Key>, most: usize) {
        for key in keys {
            if let Some(old) = self.turns.insert(key, self.next_turn) {
                self.queue.remove(&old);
            }
            self.queue.insert(self.next_turn, key);
            self.next_turn += 1;
        }
        let excess = self.queue.len().saturating_sub(most);
        for (_, key) in std::iter::from_fn(|| self.queue.pop_first()).take(excess) {
            self.turns.remove(&key);
        }
    }

    /// A page that has been given a later turn meanwhile goes on waiting for that.
    pub fn remove(&mut self, Waiting { turn, key }: Waiting) {
        if self.queue.remove(&turn).is_some() {
            self.turns.remove(&key);
        }
    }

    pub fn clear(&mut self) {
        self.queue.clear();
        self.turns.clear();
    }
}
