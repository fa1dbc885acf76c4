//! Files in the cache's folder that only make the next start faster: compiled kernels, that they have passed the
//! self-check, and which experts a model uses. One that is missing, damaged or cannot be written costs nothing but that
//! time.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::checksum::checksum;

/// The files of one kind that are kept, from the last written.
const MOST_FILES: usize = 8;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Pipelines,
    SelfChecks,
    ExpertHabits,
}

impl Kind {
    /// The name has the format's version.
    pub fn folder(self, cache_dir: &Path) -> PathBuf {
        cache_dir.join(match self {
            Self::Pipelines => "pipelines-1",
            Self::SelfChecks => "self-checks-1",
            Self::ExpertHabits => "experts-1",
        })
    }
}

/// A checksum, and then the contents.
pub(crate) struct DerivedFile {
    folder: PathBuf,
    name: String,
}

impl DerivedFile {
    /// `key` is all that the contents depend on.
    pub fn new(cache_dir: &Path, kind: Kind, key: &str) -> Self {
        let name = format!("{:032x}", u128::from_le_bytes(checksum(&[key.as_bytes()])));
        Self { folder: kind.folder(cache_dir), name }
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let path = self.folder.join(&self.name);
        fs::metadata(&path).ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
        let bytes = fs::read(path).ok()?;
        let (sum, contents) = bytes.split_first_chunk()?;
        (*sum == checksum(&[contents])).then(|| contents.to_vec())
    }

    /// Replaces the file in one step.
    pub fn write(&self, contents: &[u8]) -> io::Result<()> {
        if contents.len() as u64 >= MAX_BYTES {
            return fs::remove_file(self.folder.join(&self.name));
        }
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&checksum(&[contents]))?;
        file.write_all(contents)?;
        file.persist(self.folder.join(&self.name))?;

        let mut others = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten().filter(|entry| entry.file_name() != *self.name) {
            others.push((entry.metadata()?.modified()?, entry.path()));
        }
        others.sort_unstable();
        others.iter().rev().skip(MOST_FILES - 1).try_for_each(|(_, path)| fs::remove_file(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_holds_nothing_and_only_a_few_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let file = |key: usize| DerivedFile::new(folder.path(), Kind::Pipelines, &key.to_string());
        for key in 0..2 * MOST_FILES {
            assert_eq!(file(key).read(), None);
            file(key).write(&[key as u8; 100]).unwrap();
            assert_eq!(file(key).read(), Some(vec![key as u8; 100]));
        }
        assert_eq!(fs::read_dir(&file(0).folder).unwrap().count(), MOST_FILES);

        let last = file(2 * MOST_FILES - 1);
        let path = last.folder.join(&last.name);
        let whole = fs::read(&path).unwrap();
        for damaged in [&whole[..5], &whole[..50], &[&whole[..], &[0]].concat()] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(last.read(), None);
        }
    }
}
