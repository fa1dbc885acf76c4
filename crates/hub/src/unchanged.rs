//! Weights that a new commit shares with an older one, in a cache that has no symbolic links.
//!
//! With links, both snapshots lead to one blob. Without them, as on most Windows machines, the older snapshot holds the
//! file itself under no hash, and any commit to the repository would have it downloaded and stored again.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};

use crate::cache::Cache;
use crate::remote::Entry;
use crate::transfer::{BUFFER_BYTES, hex};
use crate::{Frontend, part};

/// Where an older snapshot holds the bytes of `file`. It reads what has the same path and size.
pub fn find(cache: &Cache, file: &Entry, frontend: &dyn Frontend) -> Option<PathBuf> {
    let expected = file.sha256()?;
    let mut places = cache.commits().into_iter().map(|commit| cache.snapshot(&commit).join(&file.path));
    places.find(|place| {
        place.symlink_metadata().is_ok_and(|about| about.is_file() && about.len() == file.size) && {
            frontend.note(&format!("checking whether the cached {} has changed", file.path.escape_debug()));
            sha256(place).is_ok_and(|found| expected.eq_ignore_ascii_case(&found))
        }
    })
}

/// Makes `part` another name of the file at `older`, or a copy where the disk has no hard links.
pub fn adopt(older: &Path, part: &Path) -> io::Result<()> {
    // An earlier try may have left either.
    let _ = fs::remove_file(part);
    let _ = fs::remove_file(part::record(part));
    fs::hard_link(older, part).or_else(|_| io::copy(&mut File::open(older)?, &mut File::create_new(part)?).map(drop))
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hash = Context::new(&SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex(hash)),
            count => hash.update(&buffer[..count]),
        }
    }
}
