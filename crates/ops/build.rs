//! Hashes this crate's sources, for `DEFINITIONS_HASH`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

fn add_folder(folder: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for path in entries.iter().map(fs::DirEntry::path) {
        if path.is_dir() {
            add_folder(&path, hasher)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(path)?;
            // A better comment is no reason to compute users' prompts again.
            let code = source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//"));
            code.for_each(|line| line.hash(hasher));
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    add_folder(Path::new("src"), &mut hasher)?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=DEFINITIONS_HASH={:016x}", hasher.finish());
    Ok(())
}
