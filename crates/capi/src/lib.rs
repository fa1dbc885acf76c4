//! The C ABI: a thin translation to the engine's API. `include/outcore.h` is made from these files.
//!
//! Every function has one rule for safety: a pointer is null, or points to what its type and its count say.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod engine;
mod requests;
mod sequences;
mod status;
mod text;

use std::ffi::c_char;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn outcore_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
