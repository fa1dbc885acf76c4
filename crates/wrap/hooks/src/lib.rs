//! The library that `outcore wrap` loads into a program: a Vulkan layer, and shims for CUDA and HIP.
//!
//! Each is a `Driver` for the residency, and a set of hooks that turn the program's allocations into the residency's.
//! All else passes through. Only the build script's second build and `cargo clippy --all-targets` compile the hooks.
// The shims' stubs are in assembly.
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code)]

#[cfg(any(second_build, all(clippy, test)))]
mod process;
#[cfg(any(second_build, all(clippy, test)))]
mod shim;
#[cfg(any(second_build, all(clippy, test)))]
mod vulkan;

/// The shared library that the second build made.
#[cfg(not(any(second_build, clippy)))]
pub static LIBRARY: &[u8] = include_bytes!(env!("LIBRARY"));
#[cfg(any(second_build, clippy))]
pub static LIBRARY: &[u8] = &[];
