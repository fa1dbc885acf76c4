//! Knows a model's weights again when their files have other times.
//!
//! Cached pages are named by the *stamps* of the model's files: their lengths and times. `chmod`, `ln` and `touch` change
//! those, exactly as a rewrite may, so only the bytes can tell. Files with unknown stamps are hashed, once, and
//! `weights-1.json` says what stamps those bytes had when they were first seen. Their pages keep that name.

use std::path::Path;
use std::{fs, io};

use outcore_formats::Hashed;
use serde::{Deserialize, Serialize};

use super::identity::fingerprint;
use crate::{Bytes, CacheOwner, Error, Progress, Setup};

const FILE: &str = "weights-1.json";
/// The oldest go beyond these: models, and the stamps that each has been seen with.
const MOST_RECORDS: usize = 256;
const MOST_STAMPS: usize = 8;

#[derive(Serialize, Deserialize)]
struct Record {
    fingerprint: String,
    /// One for each file.
    digests: Vec<u128>,
    first: Vec<i64>,
    seen: Vec<Vec<i64>>,
}

/// A file that is missing or damaged holds nothing.
fn read(folder: &Path) -> Vec<Record> {
    fs::read(folder.join(FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

/// Replaces the file in one step, since other processes may be reading it.
fn write(folder: &Path, records: &[Record]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let file = tempfile::NamedTempFile::new_in(folder)?;
    fs::write(&file, serde_json::to_vec(&records[records.len().saturating_sub(MOST_RECORDS)..])?)?;
    file.persist(folder.join(FILE))?;
    Ok(())
}

impl Setup {
    /// Sets [`Self::first_stamps`], and lets the files tell a change of their bytes from one of their times. That is
    /// worth a pass over them where pages go to disk, and for a server, which runs long enough to meet a `touch`.
    pub(crate) fn recognize_weights(&mut self, progress: Progress) -> Result<(), Error> {
        let wanted = self.plan.budgets.disk > Bytes::ZERO || self.options.cache_owner != CacheOwner::default();
        let Some(folder) = self.options.cache_dir.as_deref().filter(|_| wanted) else { return Ok(()) };
        let file = &self.raw.file;
        let fingerprint = fingerprint(file)?;
        let stamps = file.stamps();
        let is_known = |record: &Record| record.fingerprint == fingerprint && record.seen.contains(&stamps);
        if let Some(record) = read(folder).into_iter().find(is_known) {
            file.set_digests(&record.digests);
            self.first_stamps = Some(record.first);
            return Ok(());
        }

        let Hashed { digests, stamps, settled } = file.hash(progress)?;
        let mut records = read(folder);
        let same_bytes = records.iter().position(|it| it.fingerprint == fingerprint && it.digests == digests);
        let mut record = same_bytes.map(|index| records.remove(index)).unwrap_or_else(|| {
            let mut first = stamps.clone();
            // Two writes within one tick of the file system's clock leave the same stamps on other bytes.
            if records.iter().any(|other| other.first == first) {
                first.extend(digests.iter().map(|&digest| digest as i64));
            }
            Record { fingerprint, digests, first, seen: Vec::new() }
        });
        if settled {
            record.seen.insert(0, stamps);
            record.seen.truncate(MOST_STAMPS);
        }
        self.first_stamps = Some(record.first.clone());
        records.push(record);
        // A folder that takes no files gets its note from the first page.
        write(folder, &records).ok();
        Ok(())
    }
}
