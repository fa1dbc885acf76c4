//! The library that `outcore wrap` loads into a program: a Vulkan layer, and shims for CUDA and HIP.
//!
//! Each is a [`Driver`](outcore_wrap::Driver) for the residency, and a set of hooks that turn the program's allocations
//! into the residency's. All else passes through. The hooks are compiled only in the build script's second build.
#![cfg_attr(loaded, allow(unsafe_code))]

#[cfg(loaded)]
mod process;
#[cfg(loaded)]
mod shim;
#[cfg(loaded)]
mod vulkan;

/// The shared library.
#[cfg(not(loaded))]
pub static LIBRARY: &[u8] = include_bytes!(env!("LIBRARY"));
#[cfg(loaded)]
pub static LIBRARY: &[u8] = &[];
