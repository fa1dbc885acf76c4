//! The header is what cbindgen makes of the source. `tests/archive.sh` runs the tests that are written in C.

use std::fs;
use std::path::Path;

#[test]
fn the_header_is_up_to_date() {
    let (root, fresh) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")).join("outcore.h"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write_to_file(&fresh);
    let is_same = fs::read(&fresh).ok() == fs::read(root.join("include/outcore.h")).ok();
    assert!(is_same, "copy {} to crates/capi/include", fresh.display());
}
