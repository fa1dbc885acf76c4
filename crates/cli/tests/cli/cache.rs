//! The cache on disk, between real processes.

use std::fs;

use tempfile::TempDir;

use crate::common::cache::*;
use crate::common::*;

#[test]
fn a_second_process_computes_only_the_last_page_until_the_cache_is_cleared() {
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    assert_eq!([cache(folder, "list")["bytes"].as_u64(), cache(folder, "clear")["freed_bytes"].as_u64()], [Some(0); 2]);
    let (digest, cached) = answer(folder, 0, "1g");
    assert_eq!((cached, answer(folder, 0, "1g"), answer(folder, 0, "0").1), (0, (digest, 480), 0));
    let listed = cache(folder, "list");
    assert!(
        listed["entries"][0]["tokens"] == 480 && listed["entries"][0]["model"].as_str().unwrap().ends_with("qwen3")
    );
    assert_eq!(cache(folder, "clear")["freed_bytes"], listed["bytes"]);
    assert_eq!(answer(folder, 0, "1g").1, 0);
    fs::write(folder.join("file"), "").unwrap();
    assert_fails(&mut outcore(folder, &["cache", "list", "--cache-dir", "file"]), 1, "cannot use the cache");
}
