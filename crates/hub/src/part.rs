//! A file that is being downloaded, and the record of which of its bytes have arrived.
//!
//! Ranges arrive out of order, so `HASH.part` has holes, and `HASH.part.ranges` beside it lists what it holds. A part with
//! no record has no holes.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use outcore_system::{for_threads, retry_while_busy};
use serde::{Deserialize, Serialize};

pub const RECORD_ENDING: &str = ".ranges";

/// A set of bytes, as sorted ranges that do not touch.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn insert(&mut self, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let first = self.0.partition_point(|range| range.end < new.start);
        let touched = first..self.0.partition_point(|range| range.start <= new.end);
        let joined =
            self.0[touched.clone()].iter().fold(new, |all, one| all.start.min(one.start)..all.end.max(one.end));
        self.0.splice(touched, [joined]);
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// The first run of bytes that it lacks, in a file of `size`. It is empty if it lacks none.
    pub fn first_gap(&self, size: u64) -> Range<u64> {
        let start = self.0.first().filter(|first| first.start == 0).map_or(0, |first| first.end);
        let next = self.0.iter().find(|range| range.start > start);
        start..next.map_or(size, |next| next.start)
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.insert(range));
        set
    }
}

pub struct Part {
    pub file: File,
    record: PathBuf,
}

impl Part {
    /// Opens or starts the part of a file of `size`, and gives what it holds.
    pub fn open(path: &Path, size: u64) -> io::Result<(Self, Ranges)> {
        let file = for_threads(File::options().create(true).truncate(false).read(true).write(true)).open(path)?;
        if file.metadata()?.len() > size {
            file.set_len(0)?;
        }
        let part = Self { file, record: record(path) };
        let held = held(path);
        part.save(&held)?;
        Ok((part, held))
    }

    /// Records `held` once those bytes are on disk, so that the record is true after a loss of power too.
    pub fn save(&self, held: &Ranges) -> io::Result<()> {
        self.file.sync_data()?;
        replace(&self.record, &serde_json::to_vec(held)?)
    }

    /// Leaves the file alone, which must be whole or empty.
    pub fn close(self) -> io::Result<()> {
        self.file.sync_all()?;
        retry_while_busy(|| fs::remove_file(&self.record))
    }
}

pub fn record(part: &Path) -> PathBuf {
    let mut name = part.as_os_str().to_owned();
    name.push(RECORD_ENDING);
    name.into()
}

/// What has arrived of the part at `path`, which need not exist.
pub fn held(path: &Path) -> Ranges {
    let length = path.metadata().map_or(0, |about| about.len());
    let Ok(record) = fs::read(record(path)) else { return std::iter::once(0..length).collect() };
    let recorded: Ranges = serde_json::from_slice(&record).unwrap_or_default();
    recorded.0.into_iter().map(|range| range.start..range.end.min(length)).collect()
}

/// Writes a small file so that a reader sees the old or the new one.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let next = path.with_extension(format!("{}.tmp", std::process::id()));
    let replaced = fs::write(&next, contents).and_then(|()| retry_while_busy(|| fs::rename(&next, path)));
    replaced.inspect_err(|_| drop(fs::remove_file(&next)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Ranges;

    const SIZE: u64 = 24;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_are_a_set_of_bytes(ends in vec((0..=SIZE, 0..=SIZE), 0..12)) {
            let ranges: Ranges = ends.iter().map(|&(start, end)| start..end).collect();
            let bytes: BTreeSet<u64> = ends.iter().flat_map(|&(start, end)| start..end).collect();
            prop_assert_eq!(ranges.bytes(), bytes.len() as u64);
            let lacks = |byte: &u64| !bytes.contains(byte);
            let gap: Vec<u64> = (0..SIZE).skip_while(|byte| !lacks(byte)).take_while(lacks).collect();
            prop_assert_eq!(ranges.first_gap(SIZE).collect::<Vec<_>>(), gap);
        }
    }
}
