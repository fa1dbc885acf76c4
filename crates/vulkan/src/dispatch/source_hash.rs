//! A hash of the kernels' GLSL. `cargo shaders` records it beside the SPIR-V, and a test compares the two.

use std::path::Path;
use std::{fs, io};

/// FNV-1a over the names and the lines of a folder's files, so that line endings change nothing.
pub fn of(folder: &Path) -> io::Result<u64> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for entry in entries {
        let text = format!("{}\n{}", entry.file_name().display(), fs::read_to_string(entry.path())?);
        for byte in text.lines().flat_map(|line| line.bytes().chain([b'\n'])) {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        }
    }
    Ok(hash)
}
