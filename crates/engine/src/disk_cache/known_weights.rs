//! Knows a model's weights again when their files have other times.
//!
//! Cached pages are named by the *stamps* of the model's files: their lengths and times. `chmod`, `ln` and `touch` change
//! those, exactly as a rewrite may, so only the bytes can tell. Files with unknown stamps are hashed, once, and
//! `weights-1.json` says what stamps those bytes had when they were first seen. Their pages keep that name.

use std::path::Path;

use outcore_formats::Hashed;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::json_file;
use crate::model::Model;
use crate::progress::Progress;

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

fn read(folder: &Path) -> Vec<Record> {
    json_file::read(&folder.join(FILE)).unwrap_or_default()
}

/// It also lets the model's files tell a change of their bytes from a change of their times.
pub(super) fn first_stamps(folder: &Path, model: &Model, progress: Progress) -> Result<Vec<i64>, Error> {
    let fingerprint = model.fingerprint()?;
    let stamps = model.file.stamps();
    let is_known = |record: &Record| record.fingerprint == fingerprint && record.seen.contains(&stamps);
    if let Some(record) = read(folder).into_iter().find(is_known) {
        model.file.set_digests(&record.digests);
        return Ok(record.first);
    }

    let Hashed { digests, stamps, settled } = model.file.hash(progress)?;
    let mut records = read(folder);
    let same_bytes = records.iter().position(|it| it.fingerprint == fingerprint && it.digests == digests);
    let mut record = same_bytes.map(|index| records.remove(index)).unwrap_or_else(|| {
        let mut first = stamps.clone();
        // Two writes within one tick of the file system's clock leave the same stamps on other bytes.
        if records.iter().any(|other| other.first == first) {
            first.extend(digests.iter().map(|&digest| digest as i64));
        }
        Record { fingerprint: fingerprint.into(), digests, first, seen: Vec::new() }
    });
    if settled {
        record.seen.insert(0, stamps);
        record.seen.truncate(MOST_STAMPS);
    }
    let first = record.first.clone();
    records.push(record);
    // A folder that takes no files gets its note from the first page.
    json_file::replace(folder, FILE, &&records[records.len().saturating_sub(MOST_RECORDS)..]).ok();
    Ok(first)
}
