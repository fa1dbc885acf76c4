//! Builds this crate a second time, as the shared library that the first build embeds.
//!
//! `cargo install` installs nothing but programs, so the program must carry the library.

use std::env;
use std::path::Path;
use std::process::Command;

const SECOND_BUILD: &str = "OUTCORE_HOOKS_SECOND_BUILD";

fn main() {
    println!("cargo::rustc-check-cfg=cfg(second_build)");
    println!("cargo::rerun-if-env-changed={SECOND_BUILD}");
    if env::var_os(SECOND_BUILD).is_some() {
        println!("cargo::rustc-cfg=second_build");
        return;
    }
    let variable = |name| env::var(name).expect("cargo sets it");
    // Clippy needs no library, and on another architecture the crate is empty.
    if cfg!(clippy) || variable("CARGO_CFG_TARGET_ARCH") != "x86_64" {
        return;
    }
    let folder = Path::new(&variable("OUT_DIR")).join("second");
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--quiet", "--release", "--lib", "--crate-type=cdylib", "--features=second-build"])
        .args(["--target", &target, "--target-dir"])
        .arg(&folder)
        // The library's threads outlive any `dlclose`.
        .args(["--", "-Cstrip=symbols", "-Clink-arg=-Wl,-z,nodelete"])
        .env(SECOND_BUILD, "1")
        // The first build holds the lock of a folder that a user's settings name.
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .status();
    assert!(status.expect("cargo runs").success(), "the shared library did not build");
    let library = folder.join(target).join("release/liboutcore_hooks.so");
    println!("cargo::rustc-env=LIBRARY={}", library.display());
    let manifests = ["Cargo.toml", "../core/Cargo.toml", "../residency/Cargo.toml", "../../../Cargo.lock"];
    let versions = manifests.into_iter().filter(|path| Path::new(path).exists());
    versions.for_each(|path| println!("cargo::rerun-if-changed={path}"));
    // Cargo has listed the sources, those of the workspace's other crates too, in the form of a makefile.
    let rule = std::fs::read_to_string(library.with_extension("d")).expect("cargo writes it").replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
}
