//! Writes sealed pages to the disk cache, on a thread of the I/O pool.
//!
//! That thread copies a page out of memory, and then writes the copy. Before pages move, the engine's thread waits for
//! the copy that is under way, and not for the disk or its lock. It waits for those only to save a page whose room a
//! step needs, and in [`WriteBack::flush`].

use std::collections::{HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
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
/// The most pages that the writer is handed at once.
const BATCH_PAGES: usize = 1024;

enum Obstacle {
    /// Another process has had the lock for so long.
    Locked(Duration),
    Failed(io::Error),
}

/// What the engine's thread and the writer share. It is locked while a page is copied.
#[derive(Default)]
struct Handover {
    /// The front of the backlog, and where each of those pages is, if the pool still has it.
    pages: VecDeque<(Waiting, Option<Page>)>,
    reader: Option<PageReader>,
    /// Rises whenever pages may move.
    epoch: u64,
    /// The pages that the disk cache now has, or that could no longer be written.
    done: Vec<Waiting>,
    /// Whether the writer will take up more `pages`.
    is_writing: bool,
}

#[derive(Clone)]
struct Writer {
    tree: Arc<PageTree>,
    page_bytes: usize,
    handover: Arc<Mutex<Handover>>,
}

impl Writer {
    fn handover(&self) -> MutexGuard<'_, Handover> {
        self.handover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes pages while there are any in the handover, and it is told to `go_on`.
    fn run(&self, patience: Duration, go_on: &mut dyn FnMut() -> bool) -> Result<(), Obstacle> {
        let mut buffer = Vec::new();
        loop {
            let goes_on = go_on();
            let mut handover = self.handover();
            let Some((waiting, page)) = handover.pages.pop_front().filter(|_| goes_on) else {
                handover.is_writing = false;
                return Ok(());
            };
            let epoch = handover.epoch;
            drop(handover);
            let is_on_disk = self.tree.touch(&waiting.key);
            if let Some(page) = page.filter(|_| !is_on_disk) {
                let saved = self.save(&waiting.key, page, epoch, &mut buffer, patience);
                if !saved.inspect_err(|_| self.handover().is_writing = false)? {
                    continue;
                }
            }
            self.handover().done.push(waiting);
        }
    }

    /// Returns false, with nothing written, if the page may have moved since `epoch`.
    fn save(
        &self,
        key: &Key,
        page: Page,
        epoch: u64,
        buffer: &mut Vec<u8>,
        patience: Duration,
    ) -> Result<bool, Obstacle> {
        buffer.resize(self.page_bytes, 0);
        let handover = self.handover();
        let Some(reader) = handover.reader.as_ref().filter(|_| handover.epoch == epoch) else { return Ok(false) };
        reader.read(page, buffer).map_err(|error| Obstacle::Failed(io::Error::other(error)))?;
        drop(handover);
        self.write(key, buffer, patience).map(|()| true)
    }

    fn write(&self, key: &Key, page: &[u8], patience: Duration) -> Result<(), Obstacle> {
        self.tree.write(key, page, patience).map_err(Obstacle::Failed)?.then_some(()).ok_or(Obstacle::Locked(patience))
    }
}

pub(super) struct WriteBack {
    writer: Writer,
    pub backlog: Backlog,
    /// The provisional pages that have been written, because memory had no room for them.
    rescued: HashSet<Key>,
    running: Option<Ticket<Result<(), Obstacle>>>,
    /// Whether a wait for the lock has been in vain. There is no other until the lock has been seen free.
    locked_out: bool,
    noted_lock: bool,
    noted_failure: bool,
    pub notices: Vec<Notice>,
}

impl WriteBack {
    pub fn new(tree: PageTree, page_bytes: usize) -> Self {
        Self {
            writer: Writer { tree: Arc::new(tree), page_bytes, handover: Arc::default() },
            backlog: Backlog::default(),
            rescued: HashSet::new(),
            running: None,
            locked_out: false,
            noted_lock: false,
            noted_failure: false,
            notices: Vec::new(),
        }
    }

    pub fn tree(&self) -> &Arc<PageTree> {
        &self.writer.tree
    }

    /// Makes a provisional page an ordinary one.
    pub fn confirm(&mut self, key: &Key) {
        self.rescued.remove(key);
    }

    /// Deletes a provisional page, if it had to go to disk.
    pub fn discard(&mut self, key: &Key) {
        if self.rescued.remove(key) {
            self.tree().remove(key);
        }
    }

    /// Has pages written in the background. They must stay where they are until [`Self::pause`].
    pub fn resume(&mut self, io_pool: &IoPool, pool: &PagePool, reader: impl FnOnce() -> PageReader) {
        if !self.writer.handover().is_writing {
            self.finish();
        }
        self.take_done();
        if !self.backlog.is_empty() && !self.hand_over(pool, reader()) {
            // A writer that has just run out of pages has ended, or is about to.
            self.running.take().map(Ticket::wait).into_iter().for_each(|outcome| self.record(outcome));
            let writer = self.writer.clone();
            self.running = Some(io_pool.spawn(move || writer.run(Duration::ZERO, &mut || true)));
        }
    }

    /// Comes before pages move or are overwritten.
    pub fn pause(&self) {
        let mut handover = self.writer.handover();
        handover.pages.clear();
        handover.reader = None;
        handover.epoch += 1;
    }

    /// Waits for the page that is being written.
    pub fn finish(&mut self) {
        self.pause();
        if let Some(running) = self.running.take() {
            self.record(running.wait());
        }
    }

    /// Writes all pages that wait, unless another process keeps the cache locked for longer than `patience`, or than a
    /// request can wait, or it is not to `go_on`. They then go on waiting.
    pub fn flush(
        &mut self,
        pool: &PagePool,
        reader: impl Fn() -> PageReader,
        patience: Option<Duration>,
        go_on: &mut dyn FnMut() -> bool,
    ) {
        self.finish();
        let patience = patience.unwrap_or(self.patience());
        let mut blocked = false;
        while !self.backlog.is_empty() && !blocked && go_on() {
            self.hand_over(pool, reader());
            let outcome = self.writer.run(patience, go_on);
            blocked = outcome.is_err();
            self.record(outcome);
        }
        self.pause();
    }

    /// Whether a page should be written before it leaves memory.
    pub fn wants(&self, key: &Key, is_provisional: bool) -> bool {
        (is_provisional || self.backlog.contains(key)) && !self.tree().has(key)
    }

    /// Writes a page that is about to leave memory, out of its turn.
    pub fn rescue(&mut self, key: &Key, page: &[u8], is_provisional: bool) {
        self.finish();
        let outcome = if self.tree().has(key) { Ok(()) } else { self.writer.write(key, page, self.patience()) };
        self.rescued.extend(is_provisional.then_some(key));
        self.record(outcome);
    }

    /// How long a request may wait for another process's lock.
    fn patience(&self) -> Duration {
        if self.locked_out { Duration::ZERO } else { PATIENCE }
    }

    /// Gives the writer the front of the backlog. Returns whether one is at work, and otherwise one must be started.
    fn hand_over(&self, pool: &PagePool, reader: PageReader) -> bool {
        let located = |waiting: Waiting| (waiting, pool.find(&waiting.key).map(|id| pool.page(id)));
        let pages = self.backlog.iter().take(BATCH_PAGES).map(located).collect();
        let mut handover = self.writer.handover();
        handover.pages = pages;
        handover.reader = Some(reader);
        std::mem::replace(&mut handover.is_writing, true)
    }

    fn take_done(&mut self) {
        let done = std::mem::take(&mut self.writer.handover().done);
        done.into_iter().for_each(|waiting| self.backlog.remove(waiting));
    }

    fn record(&mut self, outcome: Result<(), Obstacle>) {
        self.take_done();
        let folder = self.writer.tree.folder();
        match outcome {
            Ok(()) => self.locked_out &= !self.backlog.is_empty(),
            Err(Obstacle::Locked(Duration::ZERO)) => {}
            Err(Obstacle::Locked(_)) => {
                self.locked_out = true;
                if !std::mem::replace(&mut self.noted_lock, true) {
                    self.notices.push(Notice::CacheLocked { folder: folder.into() });
                }
            }
            Err(Obstacle::Failed(cause)) => {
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
