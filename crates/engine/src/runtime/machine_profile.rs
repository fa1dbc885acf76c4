//! What has been measured of this machine, kept in the cache folder so that it is measured once.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use outcore_memory::Rates;
use serde::{Deserialize, Serialize};

use crate::json_file;

/// The name has the version too, so that releases with different formats leave each other's alone.
const FILE: &str = "machine-1.json";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Profile {
    pub rates: Rates,
    /// The CPU's threads that gave those rates.
    pub threads: usize,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// By all that the rates depend on.
    profiles: BTreeMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    vram: Option<f64>,
    link: Option<f64>,
    cpu: Option<f64>,
    together: Option<[f64; 2]>,
    op_seconds: f64,
    handover_seconds: f64,
    threads: usize,
}

/// A file that is missing or damaged holds nothing, and the machine is measured again.
fn read(folder: &Path) -> BTreeMap<String, Entry> {
    let stored = json_file::read::<Stored>(&folder.join(FILE));
    stored.filter(|stored| stored.version == VERSION).map(|stored| stored.profiles).unwrap_or_default()
}

pub(crate) fn recall(folder: &Path, key: &str, most_threads: usize) -> Option<Profile> {
    let Entry { vram, link, cpu, together, op_seconds, handover_seconds, threads } = read(folder).remove(key)?;
    let sound = [vram, link, cpu].into_iter().flatten().chain(together.into_iter().flatten()).all(|rate| rate > 0.0)
        && op_seconds.min(handover_seconds) >= 0.0
        && (1..=most_threads).contains(&threads);
    let rates = Rates { vram, link, cpu, together, disk: None, op_seconds, handover_seconds };
    sound.then_some(Profile { rates, threads })
}

pub(crate) fn keep(folder: &Path, key: &str, Profile { rates, threads }: Profile) -> io::Result<()> {
    let Rates { vram, link, cpu, together, op_seconds, handover_seconds, .. } = rates;
    let mut profiles = read(folder);
    profiles.insert(key.into(), Entry { vram, link, cpu, together, op_seconds, handover_seconds, threads });
    json_file::replace(folder, FILE, &Stored { version: VERSION, profiles })
}

/// Has the next run measure again.
pub(crate) fn forget(folder: &Path) {
    fs::remove_file(folder.join(FILE)).ok();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_damaged_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version": 1, "profiles": {"card": {"vram": 4e11, "link": 1.2e10, "cpu": 4.5e10,
            "together": [9e9, 3.6e10], "op_seconds": 8e-6, "handover_seconds": 4e-5, "threads": 6}}}"#;
        fs::write(folder.path().join(FILE), text).unwrap();
        let profile = recall(folder.path(), "card", 8).unwrap();
        assert_eq!(
            (profile.rates.link, profile.rates.together, profile.threads),
            (Some(1.2e10), Some([9e9, 3.6e10]), 6)
        );
        assert_eq!([recall(folder.path(), "card", 4), recall(folder.path(), "other", 8)], [None; 2]);

        keep(folder.path(), "other", Profile { threads: 2, ..profile }).unwrap();
        assert_eq!(recall(folder.path(), "card", 8), Some(profile));
        for damaged in [&text[..50], "", &text.replace("4e11", "-1"), &text.replace(": 1,", ": 2,")] {
            fs::write(folder.path().join(FILE), damaged).unwrap();
            assert_eq!(recall(folder.path(), "card", 8), None);
            keep(folder.path(), "card", profile).unwrap();
            assert_eq!(recall(folder.path(), "card", 8), Some(profile));
        }
    }
}
