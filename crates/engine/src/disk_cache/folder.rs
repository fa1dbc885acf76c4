//! The folder of the cache on disk, and walks over its pages that hold one entry at a time.

use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use outcore_memory::Key;
use outcore_system as system;

/// A file takes whole blocks.
pub(super) const BLOCK: u64 = 4096;
/// Backup programs leave out a folder whose `CACHEDIR.TAG` starts with the first line.
const TAG: &str =
    "Signature: 8a477f597d28d172789f06886806bc55\n# outcore's cached prompts. See https://bford.info/cachedir/\n";

/// The name has the format's version, so that releases with different formats leave each other's alone.
pub(super) fn under(cache_dir: &Path) -> PathBuf {
    cache_dir.join("context-1")
}

/// The tag goes here and not in `--cache-dir`, which may have the user's own files too.
pub(super) fn create(folder: &Path) -> io::Result<()> {
    system::private_folder(folder)?;
    let tag = folder.join("CACHEDIR.TAG");
    if !fs::metadata(&tag).is_ok_and(|file| file.len() == TAG.len() as u64) {
        // A disk that cannot be written to still serves its pages.
        let file = system::private_file().create(true).truncate(true).open(tag);
        file.and_then(|file| system::write_at(&file, 0, TAG.as_bytes())).ok();
    }
    Ok(())
}

pub(super) fn name(key: &Key) -> String {
    blake3::Hash::from(key.0).to_hex().to_string()
}

/// What another process has just deleted is simply not there.
pub(super) fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn remove(file: &Path) -> io::Result<()> {
    unless_gone(system::retry_while_busy(|| fs::remove_file(file))).map(drop)
}

/// A count is stored with its complement, so that damage shows.
pub(super) fn read_count(file: &File, index: u64) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    system::read_at(file, 16 * index, words.as_flattened_mut()).ok()?;
    let [count, check] = words.map(u64::from_le_bytes);
    (count == !check).then_some(count)
}

pub(super) fn write_count(file: &File, index: u64, count: u64) -> io::Result<()> {
    system::write_at(file, 16 * index, [count, !count].map(u64::to_le_bytes).as_flattened())
}

pub(super) fn entries(folder: &Path) -> io::Result<impl Iterator<Item = io::Result<DirEntry>> + use<>> {
    Ok(unless_gone(system::retry_while_busy(|| fs::read_dir(folder)))?
        .into_iter()
        .flatten()
        .map_while(|entry| unless_gone(entry).transpose()))
}

fn is_key(entry: &DirEntry) -> bool {
    blake3::Hash::from_hex(entry.file_name().as_encoded_bytes()).is_ok()
}

/// The folders that each have the pages of one model and one owner.
pub(super) fn trees(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let is_tree = |entry: &DirEntry| is_key(entry) && entry.file_type().is_ok_and(|kind| kind.is_dir());
    entries(folder)?.filter(|entry| entry.as_ref().map_or(true, is_tree)).map(|entry| Ok(entry?.path())).collect()
}

pub(super) fn has_pages(tree: &Path) -> io::Result<bool> {
    Ok(entries(tree)?.any(|entry| entry.as_ref().map_or(true, is_key)))
}

pub(super) struct PageFile {
    pub entry: DirEntry,
    pub last_used: SystemTime,
    pub bytes: u64,
}

pub(super) fn for_each_page(tree: &Path, mut each: impl FnMut(PageFile) -> io::Result<()>) -> io::Result<()> {
    for entry in entries(tree)? {
        let entry = entry?;
        if is_key(&entry)
            && let Some(file) = unless_gone(entry.metadata())?.filter(fs::Metadata::is_file)
        {
            each(PageFile { entry, last_used: file.modified()?, bytes: file.len().next_multiple_of(BLOCK) })?;
        }
    }
    Ok(())
}
