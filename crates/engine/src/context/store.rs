//! Sealed pages on disk, which outlast the process. Any number of processes may share the folder.
//!
//! `context-1/ROOT/KEY` is a page: a header with its checksum, and its bytes. ROOT is the key that a model's tree
//! starts from, and `about.json` beside the pages describes it. A file's time is its page's last use. A writer holds a
//! lock on `usage`, counts its page there first, and renames it into place. So a kill leaves the count too high at
//! worst, and the pages are counted afresh whenever it reaches the quota.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use outcore_memory::Key;
use outcore_system as system;
use serde::{Deserialize, Serialize};

use super::Identity;
use crate::checksum::checksum;
use crate::{Bytes, Error};

/// The name has the version too, so that releases with different formats leave each other's alone.
const FOLDER: &str = "context-1";
const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"OCPAGE\0\0";
const HEADER: usize = 32;
const ABOUT: &str = "about.json";
/// A file takes whole blocks.
const BLOCK: u64 = 4096;
/// How long a writer waits for another process, which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
struct About {
    version: u32,
    model: String,
    variant: String,
}

/// What the cache on disk has of one model, with one choice of KV types and arithmetic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedContext {
    /// The model's file. This and `variant` are empty if their record is damaged.
    pub model: String,
    pub variant: String,
    pub tokens: usize,
    pub bytes: Bytes,
    pub last_used: SystemTime,
}

/// Lists the context that is kept under [`crate::Options::cache_dir`], from the last used.
pub fn list_cache(cache_dir: &Path) -> Result<Vec<CachedContext>, Error> {
    let mut found = Vec::new();
    for tree in named_by_keys(&cache_dir.join(FOLDER)).map_err(Error::cache(cache_dir))? {
        let pages = pages_in(&tree).map_err(Error::cache(cache_dir))?;
        let about = fs::read(tree.join(ABOUT)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let About { model, variant, .. } = about.unwrap_or_default();
        let mark = Key::MARK.map(|byte| format!("{byte:02x}")).concat();
        let is_history = |path: &Path| path.file_name().is_some_and(|name| !name.to_string_lossy().starts_with(&mark));
        let (tokens, bytes) = (
            pages.iter().filter(|page| is_history(&page.2)).count() * outcore_ops::layout::PAGE,
            Bytes(pages.iter().map(|page| page.1).sum()),
        );
        let last_used = pages.iter().map(|page| page.0).max();
        found.extend(last_used.map(|last_used| CachedContext { model, variant, tokens, bytes, last_used }));
    }
    found.sort_by_key(|it| std::cmp::Reverse(it.last_used));
    Ok(found)
}

/// Deletes all context that is kept under [`crate::Options::cache_dir`], and returns its size. Running engines go on.
pub fn clear_cache(cache_dir: &Path) -> Result<Bytes, Error> {
    let folder = cache_dir.join(FOLDER);
    let clear = || {
        let ledger = Ledger::lock(&folder, true)?.expect("it has waited");
        remove(&folder.join(Ledger::INCOMING))?;
        let [before, _] = ledger.recount(0)?;
        Ok(Bytes(before))
    };
    if folder.exists() { clear().map_err(Error::cache(cache_dir)) } else { Ok(Bytes::ZERO) }
}

/// Deletes all context that is kept under [`crate::Options::cache_dir`] for the model at this path, or for any in this
/// folder, whoever owns it. Returns its size. Call it before the files are deleted, so that links to them are followed.
pub fn forget_model(cache_dir: &Path, model: &Path) -> Result<Bytes, Error> {
    let spellings = |path: &Path| [std::path::absolute(path), fs::canonicalize(path)].into_iter().flatten();
    let forget = || {
        let mut freed = Bytes::ZERO;
        for tree in named_by_keys(&cache_dir.join(FOLDER))? {
            let about = fs::read(tree.join(ABOUT)).ok().and_then(|bytes| serde_json::from_slice::<About>(&bytes).ok());
            let is_model = |path: PathBuf| spellings(model).any(|model| path.starts_with(model));
            if about.is_some_and(|about| spellings(about.model.as_ref()).any(is_model)) {
                freed += Bytes(pages_in(&tree)?.iter().map(|page| page.1).sum());
                fs::remove_dir_all(tree)?;
            }
        }
        Ok(freed)
    };
    forget().map_err(Error::cache(cache_dir))
}

/// What all models' pages take, as far as it can be told at once.
pub(crate) fn bytes(cache_dir: &Path) -> Bytes {
    let folder = &cache_dir.join(FOLDER);
    let ledger = File::open(folder.join(Ledger::USAGE)).map(|file| Ledger { folder, file });
    Bytes(ledger.ok().and_then(|ledger| ledger.count()).unwrap_or(0))
}

/// Deletes pages until the rest are within `quota`.
pub(crate) fn trim(cache_dir: &Path, quota: Bytes) -> io::Result<()> {
    if bytes(cache_dir) <= quota {
        return Ok(());
    }
    Ledger::lock(&cache_dir.join(FOLDER), true)?.expect("it has waited").make_room(quota, 0).map(drop)
}

/// Room is made a tenth at a time, so that counting costs little for each page.
fn low_water(quota: u64) -> u64 {
    quota - quota / 10
}

/// What another process has just deleted is simply not there.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn remove(file: &Path) -> io::Result<()> {
    unless_gone(fs::remove_file(file)).map(drop)
}

fn name(key: &Key) -> String {
    blake3::Hash::from(key.0).to_hex().to_string()
}

fn named_by_keys(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = unless_gone(fs::read_dir(folder))?.into_iter().flatten().collect::<io::Result<Vec<_>>>();
    let is_key = |entry: &fs::DirEntry| blake3::Hash::from_hex(entry.file_name().as_encoded_bytes()).is_ok();
    Ok(unless_gone(entries)?.into_iter().flatten().filter(is_key).map(|entry| entry.path()).collect())
}

/// Each page's last use, size and file.
fn pages_in(tree: &Path) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
    let mut pages = Vec::new();
    for path in if tree.is_dir() { named_by_keys(tree)? } else { Vec::new() } {
        if let Some(file) = unless_gone(fs::symlink_metadata(&path))?.filter(fs::Metadata::is_file) {
            pages.push((file.modified()?, file.len().next_multiple_of(BLOCK), path));
        }
    }
    Ok(pages)
}

/// The lock on a folder, and its count of bytes.
struct Ledger<'a> {
    folder: &'a Path,
    file: File,
}

impl<'a> Ledger<'a> {
    const USAGE: &'static str = "usage";
    const INCOMING: &'static str = "incoming";

    /// Gives `None` if another process has the lock, unless it `waits`.
    fn lock(folder: &'a Path, waits: bool) -> io::Result<Option<Self>> {
        system::private_folder(folder)?;
        let (file, started) = (system::private_file().create(true).open(folder.join(Self::USAGE))?, Instant::now());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self { folder, file })),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if !waits => return Ok(None),
                Err(_) if started.elapsed() > PATIENCE => {
                    return Err(io::Error::other("another process keeps it locked"));
                }
                Err(_) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// It is stored with its complement, so that damage shows.
    fn count(&self) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        system::read_at(&self.file, 0, words.as_flattened_mut()).ok()?;
        let [count, check] = words.map(u64::from_le_bytes);
        (count == !check).then_some(count)
    }

    fn set(&self, count: u64) -> io::Result<()> {
        system::write_at(&self.file, 0, [count, !count].map(u64::to_le_bytes).as_flattened())
    }

    /// Returns the count, which leaves room for `bytes` more.
    fn make_room(&self, Bytes(quota): Bytes, bytes: u64) -> io::Result<u64> {
        match self.count().filter(|count| count.saturating_add(bytes) <= quota) {
            Some(count) => Ok(count),
            None => Ok(self.recount(low_water(quota).min(quota.saturating_sub(bytes)))?[1]),
        }
    }

    /// Deletes the least recently used pages until at most `most` bytes are left. Returns the count before and after.
    fn recount(&self, most: u64) -> io::Result<[u64; 2]> {
        let (trees, mut pages) = (named_by_keys(self.folder)?, Vec::new());
        for tree in &trees {
            pages.extend(pages_in(tree)?);
        }
        let before: u64 = pages.iter().map(|page| page.1).sum();
        let mut count = before;
        pages.sort_unstable();
        for (_, bytes, path) in pages {
            if count > most || most == 0 {
                remove(&path)?;
                count -= bytes;
            }
        }
        for tree in trees.iter().filter(|tree| tree.is_dir() && named_by_keys(tree).is_ok_and(|it| it.is_empty())) {
            fs::remove_dir_all(tree)?;
        }
        self.set(count).map(|()| [before, count])
    }

    /// Writes a file that appears whole or not at all.
    fn put(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        let incoming = self.folder.join(Self::INCOMING);
        let mut file = system::private_file().create(true).truncate(true).open(&incoming)?;
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        // The system's own clock for files is too coarse to order them.
        let placed =
            written.and_then(|()| file.set_modified(SystemTime::now())).and_then(|()| fs::rename(&incoming, path));
        placed.inspect_err(|_| drop(remove(&incoming)))
    }
}

/// One model's pages in the cache.
#[derive(Clone)]
pub(crate) struct Store {
    folder: PathBuf,
    tree: PathBuf,
    about: About,
    file_bytes: u64,
}

impl Store {
    pub fn open(cache_dir: &Path, identity: &Identity, model: &Path, page_bytes: usize) -> io::Result<Self> {
        let (folder, model) = (cache_dir.join(FOLDER), std::path::absolute(model)?.display().to_string());
        system::private_folder(&folder)?;
        let about = About { version: VERSION, model, variant: identity.variant.clone() };
        let file_bytes = ((HEADER + page_bytes) as u64).next_multiple_of(BLOCK);
        Ok(Self { tree: folder.join(name(&identity.root)), folder, about, file_bytes })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The longest sequence that can be kept whole.
    pub fn most_pages(&self, Bytes(quota): Bytes) -> usize {
        (low_water(quota) / self.file_bytes) as usize
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.tree.join(name(key))
    }

    pub fn has(&self, key: &Key) -> bool {
        self.path(key).is_file()
    }

    /// Marks a page as just used, if it is there.
    pub fn touch(&self, key: &Key) -> bool {
        self.has(key) && File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
    }

    /// Returns whether `out` has the page. A damaged one is deleted, so that it is written again.
    pub fn read(&self, key: &Key, out: &mut [u8]) -> bool {
        let mut found = [0; HEADER];
        let read =
            File::open(self.path(key)).and_then(|mut it| it.read_exact(&mut found).and_then(|()| it.read_exact(out)));
        let sound = read.is_ok() && found[..] == header(key, out);
        if !sound && read.err().is_none_or(|error| error.kind() == ErrorKind::UnexpectedEof) {
            remove(&self.path(key)).ok();
        }
        sound
    }

    /// Returns false, with nothing done, if another process is writing and this one never `waits`.
    /// The `quota` is for all models together, and the pages beyond it go first.
    pub fn write(&self, key: &Key, page: &[u8], quota: Bytes, waits: bool) -> io::Result<bool> {
        if self.most_pages(quota) == 0 {
            return Ok(true);
        }
        let header = header(key, page);
        let Some(ledger) = Ledger::lock(&self.folder, waits)? else { return Ok(false) };
        ledger.set(ledger.make_room(quota, self.file_bytes)? + self.file_bytes)?;
        if !self.tree.join(ABOUT).exists() {
            system::private_folder(&self.tree)?;
            ledger.put(&self.tree.join(ABOUT), &[&serde_json::to_vec(&self.about)?])?;
        }
        ledger.put(&self.path(key), &[&header, page]).map(|()| true)
    }
}

/// The checksum covers the key, so that a page under another's name is refused too.
fn header(key: &Key, page: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &(page.len() as u32).to_le_bytes(), &checksum(&[&key.0, page])].concat()
}
