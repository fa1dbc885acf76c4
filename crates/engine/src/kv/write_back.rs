//! Writes sealed pages to the disk cache, on a thread of the I/O pool.
//!
//! That thread copies a page out of memory, and then writes the copy. Before pages move, the engine's thread waits for
//! the copy that is under way, and not for the disk or its lock. It waits for those only to save a page whose room a
//! step needs, and in [`WriteBack::flush`].

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use outcore_memory::{Key, PagePool};
use outcore_ops::Page;

use super::backlog::{Backlog, Waiting};
use super::spill::PageReader;
use crate::disk_cache::PageTree;
use crate::notice::Notice;
use crate::runtime::{IoPool, Ticket};

/// Long enough for another process to write a page, and too short for a request to feel it.
const PATIENCE: Duration = Duration::from_millis(100);
/// The most pages in one batch.
const BATCH_PAGES: usize = 1024;

/// How far a batch has come.
#[derive(Default)]
struct Written {
    pages: Vec<Waiting>,
    obstacle: Option<Obstacle>,
}

enum Obstacle {
    /// Another process has had the lock for so long.
    Locked(Duration),
    Failed(io::Error),
}

/// The front of the backlog, and where each of those pages is, if the pool still has it.
struct Batch {
    tree: Arc<PageTree>,
    pages: Vec<(Waiting, Option<Page>)>,
    reader: PageReader,
    page_bytes: usize,
    patience: Duration,
    /// Whether the pages may have moved. It is locked while one is copied.
    moved: Arc<Mutex<bool>>,
}

impl Batch {
    fn write(self) -> Written {
        let mut written = Written::default();
        let mut buffer = Vec::new();
        for (waiting, page) in self.pages {
            let is_on_disk = self.tree.touch(&waiting.key);
            if let Some(page) = page.filter(|_| !is_on_disk) {
                buffer.resize(self.page_bytes, 0);
                let moved = self.moved.lock().unwrap_or_else(PoisonError::into_inner);
                if *moved {
                    break;
                }
                let read =
                    self.reader.read(page, &mut buffer).map_err(|error| Obstacle::Failed(io::Error::other(error)));
                drop(moved);
                written.obstacle = read.and_then(|()| write(&self.tree, &waiting.key, &buffer, self.patience)).err();
            }
            if written.obstacle.is_some() {
                break;
            }
            written.pages.push(waiting);
        }
        written
    }
}

fn write(tree: &PageTree, key: &Key, page: &[u8], patience: Duration) -> Result<(), Obstacle> {
    tree.write(key, page, patience).map_err(Obstacle::Failed)?.then_some(()).ok_or(Obstacle::Locked(patience))
}

/// A batch on the I/O pool.
struct Running {
    ticket: Ticket<Written>,
    moved: Arc<Mutex<bool>>,
}

pub(super) struct WriteBack {
    pub tree: Arc<PageTree>,
    page_bytes: usize,
    pub backlog: Backlog,
    /// The provisional pages that have been written, because memory had no room for them.
    rescued: HashSet<Key>,
    running: Option<Running>,
    /// Whether a wait for the lock has been in vain. There is no other until the lock has been seen free.
    locked_out: bool,
    noted_lock: bool,
    noted_failure: bool,
    pub notices: Vec<Notice>,
}

impl WriteBack {
    pub fn new(tree: PageTree, page_bytes: usize) -> Self {
        Self {
            tree: Arc::new(tree),
            page_bytes,
            backlog: Backlog::default(),
            rescued: HashSet::new(),
            running: None,
            locked_out: false,
            noted_lock: false,
            noted_failure: false,
            notices: Vec::new(),
        }
    }

    /// Makes a provisional page an ordinary one.
    pub fn confirm(&mut self, key: &Key) {
        self.rescued.remove(key);
    }

    /// Deletes a provisional page, if it had to go to disk.
    pub fn discard(&mut self, key: &Key) {
        if self.rescued.remove(key) {
            self.tree.remove(key);
        }
    }

    /// Starts a batch, unless one is under way. Its pages must stay where they are until [`Self::pause`].
    pub fn resume(&mut self, io_pool: &IoPool, pool: &PagePool, reader: impl FnOnce() -> PageReader) {
        if self.running.as_ref().is_some_and(|running| running.ticket.is_done()) {
            self.finish();
        }
        if self.running.is_none() && !self.backlog.is_empty() {
            let batch = self.batch(pool, reader(), Duration::ZERO);
            self.running = Some(Running { moved: batch.moved.clone(), ticket: io_pool.spawn(|| batch.write()) });
        }
    }

    /// Comes before pages move or are overwritten.
    pub fn pause(&self) {
        if let Some(running) = &self.running {
            *running.moved.lock().unwrap_or_else(PoisonError::into_inner) = true;
        }
    }

    /// Waits for the page that is being written.
    pub fn finish(&mut self) {
        self.pause();
        if let Some(running) = self.running.take() {
            self.record(running.ticket.wait());
        }
    }

    /// Writes all pages that wait, unless another process keeps the cache locked for longer than `patience`, or than a
    /// request can wait. They then go on waiting.
    pub fn flush(&mut self, pool: &PagePool, reader: impl Fn() -> PageReader, patience: Option<Duration>) {
        self.finish();
        let patience = patience.unwrap_or(self.patience());
        let mut blocked = false;
        while !self.backlog.is_empty() && !blocked {
            let written = self.batch(pool, reader(), patience).write();
            blocked = written.obstacle.is_some();
            self.record(written);
        }
    }

    /// Whether a page should be written before it leaves memory.
    pub fn wants(&self, key: &Key, is_provisional: bool) -> bool {
        (is_provisional || self.backlog.contains(key)) && !self.tree.has(key)
    }

    /// Writes a page that is about to leave memory, out of its turn.
    pub fn rescue(&mut self, key: &Key, page: &[u8], is_provisional: bool) {
        self.finish();
        let obstacle = (!self.tree.has(key)).then(|| write(&self.tree, key, page, self.patience()).err()).flatten();
        self.rescued.extend(is_provisional.then_some(key));
        self.record(Written { pages: Vec::new(), obstacle });
    }

    /// How long a request may wait for another process's lock.
    fn patience(&self) -> Duration {
        if self.locked_out { Duration::ZERO } else { PATIENCE }
    }

    fn batch(&self, pool: &PagePool, reader: PageReader, patience: Duration) -> Batch {
        let located = |waiting: Waiting| (waiting, pool.find(&waiting.key).map(|id| pool.page(id)));
        let pages = self.backlog.iter().take(BATCH_PAGES).map(located).collect();
        Batch { tree: self.tree.clone(), pages, reader, page_bytes: self.page_bytes, patience, moved: Arc::default() }
    }

    fn record(&mut self, Written { pages, obstacle }: Written) {
        pages.into_iter().for_each(|waiting| self.backlog.remove(waiting));
        let folder = self.tree.folder();
        match obstacle {
            None => self.locked_out &= !self.backlog.is_empty(),
            Some(Obstacle::Locked(Duration::ZERO)) => {}
            Some(Obstacle::Locked(_)) => {
                self.locked_out = true;
                if !std::mem::replace(&mut self.noted_lock, true) {
                    self.notices.push(Notice::CacheLocked { folder: folder.into() });
                }
            }
            Some(Obstacle::Failed(cause)) => {
                self.backlog.clear();
                if !std::mem::replace(&mut self.noted_failure, true) {
                    self.notices.push(Notice::ContextNotKept { folder: folder.into(), cause: cause.to_string() });
                }
            }
        }
    }
}

impl Drop for WriteBack {
    fn drop(&mut self) {
        self.pause();
    }
}
