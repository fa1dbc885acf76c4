//! The pages that the cache on disk has yet to take, and their way there.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::time::Duration;

use outcore_memory::Key;

use super::store::Store;
use crate::Notice;

/// Long enough for another process to write a page, and too short for a request to feel it.
const PATIENCE: Duration = Duration::from_millis(100);

/// How far some writing has come.
#[derive(Default)]
pub(super) struct Written {
    /// The pages at the front of the backlog that it has dealt with.
    pub pages: usize,
    pub obstacle: Option<Obstacle>,
}

pub(super) enum Obstacle {
    /// Another process has had the lock for so long.
    Locked(Duration),
    Failed(io::Error),
}

#[derive(Default)]
pub(super) struct Backlog {
    /// Sealed pages that the store should have, in the order in which they should count as used.
    queue: BTreeMap<u64, Key>,
    tickets: HashMap<Key, u64>,
    next_ticket: u64,
    /// Pages of checkpoints that will likely be discarded soon. They go to disk only if memory has no room for them.
    provisional: HashMap<Key, Provisional>,
    /// Whether a wait for the lock has been in vain. There is no other until the lock has been seen free.
    locked_out: bool,
    noted_lock: bool,
    noted_failure: bool,
    pub notices: Vec<Notice>,
}

#[derive(Default)]
pub(super) struct Provisional {
    pub on_disk: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.queue.values()
    }

    /// Puts each key at the end. Those at the front go if more than `most` then wait.
    pub fn extend(&mut self, keys: impl Iterator<Item = Key>, most: usize) {
        for key in keys {
            if let Some(old) = self.tickets.insert(key, self.next_ticket) {
                self.queue.remove(&old);
            }
            self.queue.insert(self.next_ticket, key);
            self.next_ticket += 1;
        }
        self.pop(self.queue.len().saturating_sub(most));
    }

    fn pop(&mut self, count: usize) {
        for (_, key) in std::iter::from_fn(|| self.queue.pop_first()).take(count) {
            self.tickets.remove(&key);
        }
    }

    pub fn add_provisional(&mut self, key: Key) {
        self.provisional.entry(key).or_default();
    }

    /// Makes a page an ordinary one.
    pub fn take_provisional(&mut self, key: &Key) -> Option<Provisional> {
        self.provisional.remove(key)
    }

    /// Whether a page should be written before it leaves memory.
    pub fn wants(&self, key: &Key) -> bool {
        self.tickets.contains_key(key) || self.provisional.contains_key(key)
    }

    /// How long a request may wait for another process's lock.
    pub fn patience(&self) -> Duration {
        if self.locked_out { Duration::ZERO } else { PATIENCE }
    }

    /// Writes a page that is about to leave memory, out of its turn.
    pub fn rescue(&mut self, store: &Store, key: &Key, page: &[u8]) {
        let obstacle = write(store, key, page, self.patience()).err();
        if let Some(provisional) = self.provisional.get_mut(key) {
            provisional.on_disk = true;
        }
        self.record(store, Written { pages: 0, obstacle });
    }

    pub fn record(&mut self, store: &Store, Written { pages, obstacle }: Written) {
        self.pop(pages);
        match obstacle {
            None => self.locked_out &= !self.is_empty(),
            Some(Obstacle::Locked(Duration::ZERO)) => {}
            Some(Obstacle::Locked(_)) => {
                self.locked_out = true;
                if !std::mem::replace(&mut self.noted_lock, true) {
                    self.notices.push(Notice::CacheLocked { folder: store.folder().into() });
                }
            }
            Some(Obstacle::Failed(cause)) => {
                self.pop(usize::MAX);
                if !std::mem::replace(&mut self.noted_failure, true) {
                    let folder = store.folder().into();
                    self.notices.push(Notice::ContextNotKept { folder, cause: cause.to_string() });
                }
            }
        }
    }
}

pub(super) fn write(store: &Store, key: &Key, page: &[u8], patience: Duration) -> Result<(), Obstacle> {
    store.write(key, page, patience).map_err(Obstacle::Failed)?.then_some(()).ok_or(Obstacle::Locked(patience))
}
