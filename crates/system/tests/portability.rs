//! Keeps the calls that are particular to an operating system in this crate.

use std::fs;
use std::path::{Path, PathBuf};

const MARKS: [&str; 12] = [
    "os::unix",
    "os::linux",
    "os::fd",
    "os::windows",
    "libc::",
    "rustix::",
    "signal_hook",
    "target_os",
    "cfg(unix",
    "cfg(windows",
    "\"/proc/",
    "\"/sys/",
];
const EXEMPT: [&str; 2] = ["system", "wrap"];
/// Where the command leaves `wrap` out.
const EXEMPT_CONDITION: &str = r#"all(feature = "wrap", target_os = "linux", target_arch = "x86_64")"#;

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The lines with a mark, in a Rust file or in those below a folder.
fn marked_lines(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return entries(path).iter().flat_map(|path| marked_lines(path)).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Vec::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let is_marked = |line: &&str| MARKS.iter().any(|mark| line.contains(mark)) && !line.contains(EXEMPT_CONDITION);
    let marked = text.lines().filter(is_marked);
    marked.map(|line| format!("{}: {}", path.display(), line.trim())).collect()
}

#[test]
fn other_crates_reach_the_operating_system_through_this_one() {
    let own = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert!(!marked_lines(&own.join("src")).is_empty(), "the search finds nothing, even here");
    let mut crates = entries(own.parent().unwrap());
    crates.retain(|folder| !EXEMPT.iter().any(|name| folder.ends_with(name)));
    let found: Vec<String> = crates.iter().flat_map(|folder| marked_lines(&folder.join("src"))).collect();
    assert!(found.is_empty(), "move these calls to outcore-system:\n{}", found.join("\n"));
}
