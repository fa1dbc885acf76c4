//! What this crate takes from the operating system.

pub use outcore_system::{HeapTrimmer, Mapping, share_one_heap};
