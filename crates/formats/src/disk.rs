//! One open file of a model.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use outcore_system::{self as system, Mapping};

use crate::Error;
use crate::watch::{Known, Stamp};

/// What direct reads must be aligned to, in the file and in memory.
const SECTOR: usize = 4096;
/// Direct reads go through one huge page. Into small pages, a read is a list of hundreds of pieces, which the kernel must
/// pin one by one, and which halves the rate of a virtual disk.
const BOUNCE_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    /// Shared by all who read through the system's cache, since a process may open only so many files.
    file: Arc<File>,
    len: u64,
    known: Arc<Mutex<Known>>,
    /// There if reads are direct.
    bounces: Option<Bounces>,
}

/// Spare buffers for direct reads, which all shards of a model share.
pub(crate) type Bounces = Arc<Mutex<Vec<Mapping>>>;

fn stamp(file: &File) -> io::Result<Stamp> {
    system::file_stamp(file).map(|system::FileStamp { len, written, changed }| Stamp { len, written, changed })
}

/// Reads a shard from its start. The file's own cursor is shared, and on Windows there is none.
pub(crate) struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        system::read_some_at(self.file, self.offset, out).inspect(|&count| self.offset += count as u64)
    }
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Asked before opening, because opening a pipe waits for its writer.
        if !fs::metadata(path).map_err(Error::read(path))?.is_file() {
            return Err(Error::refused(path, "this is not a regular file", "save the model to a file, and name that"));
        }
        let file = system::open_watched(path).map_err(Error::read(path))?;
        let at_open = stamp(&file).map_err(Error::read(path))?;
        let known = Arc::new(Mutex::new(Known::new(at_open)));
        let shard = Self { path: path.into(), file: Arc::new(file), len: at_open.len, known, bounces: None };
        if shard.starts_with(b"version https://git-lfs")? {
            let cause = "this is a Git LFS pointer, not the file that it stands for";
            return Err(Error::refused(path, cause, "run `git lfs pull` in its repository, or download the file"));
        }
        Ok(shard)
    }

    /// Opens one of several files that make up a model.
    pub fn open_part(path: &Path) -> Result<Self, Error> {
        if !path.try_exists().map_err(Error::read(path))? {
            let way_out = "download it, and keep all shards in one folder under their own names";
            return Err(Error::refused(path, "this shard of the model is missing", way_out));
        }
        Self::open(path)
    }

    /// The same file again. With `bounces` its reads go round the system's cache, unless its file system has no such
    /// reads, as one that lives in memory may not.
    pub fn reopen(&self, bounces: Option<&Bounces>) -> Self {
        let with =
            |file, bounces| Self { path: self.path.clone(), file, len: self.len, known: self.known.clone(), bounces };
        let direct = |bounces: &Bounces| {
            let file = system::reopen_direct(&self.file).ok()?;
            Some(with(Arc::new(file), Some(bounces.clone()))).filter(|shard| shard.read_at(0, &mut [0]).is_ok())
        };
        bounces.and_then(direct).unwrap_or_else(|| with(self.file.clone(), None))
    }

    fn read_direct(&self, bounces: &Bounces, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
        let spare = bounces.lock().unwrap().pop();
        // Only the aligned half of the mapping is written, and so takes RAM.
        let mut mapping = spare.or_else(|| Mapping::new(2 * BOUNCE_BYTES)).ok_or(io::ErrorKind::OutOfMemory)?;
        let bytes = mapping.as_mut_slice();
        let start = bytes.as_ptr().align_offset(BOUNCE_BYTES);
        let bounce = &mut bytes[start..][..BOUNCE_BYTES];
        while !out.is_empty() {
            let skip = offset as usize % SECTOR;
            let sectors = &mut bounce[..(skip + out.len()).next_multiple_of(SECTOR).min(BOUNCE_BYTES)];
            // The file may end within the last sector.
            let count = match system::read_some_at(&self.file, offset - skip as u64, sectors) {
                Ok(count) if count <= skip => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => (read? - skip).min(out.len()),
            };
            out.split_off_mut(..count).expect("it has that many").copy_from_slice(&sectors[skip..][..count]);
            offset += count as u64;
        }
        bounces.lock().unwrap().push(mapping);
        Ok(())
    }

    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { file: &self.file, offset: 0 }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Its length, and the times of its last write and its last change of any kind.
    pub fn stamp(&self) -> [i64; 5] {
        self.known().good.numbers()
    }

    pub fn stamp_now(&self) -> Result<Stamp, Error> {
        stamp(&self.file).map_err(Error::read(&self.path))
    }

    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("a reader panicked")
    }

    pub fn starts_with(&self, prefix: &[u8]) -> Result<bool, Error> {
        let mut start = vec![0; self.len().min(prefix.len() as u64) as usize];
        self.read_at(0, &mut start)?;
        Ok(start == prefix)
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        self.watched(|| self.read_unwatched(offset, out))?.map_err(Error::read(&self.path))
    }

    pub fn read_unwatched(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        match &self.bounces {
            Some(bounces) => self.read_direct(bounces, offset, out),
            None => system::read_at(&self.file, offset, out),
        }
    }

    /// Checks that named tensors, whose bytes are counted from `base`, lie apart and within the file.
    pub fn check_extents(&self, base: u64, mut extents: Vec<(Range<u64>, &str)>) -> Result<(), Error> {
        extents.sort_by_key(|(bytes, _)| (bytes.start, bytes.end));
        if let Some(pair) = extents.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
            return Err(Error::damaged(&self.path, format!("the tensors {} and {} overlap", pair[0].1, pair[1].1)));
        }
        let needed = extents.last().map_or(0, |(bytes, _)| base.saturating_add(bytes.end));
        if needed > self.len() {
            let cause = format!("the file is cut short: it has {} bytes, and its tensors need {needed}", self.len());
            return Err(Error::damaged(&self.path, cause));
        }
        Ok(())
    }
}
