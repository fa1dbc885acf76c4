//! The models of `outcore-test-models`.

pub use outcore_test_models::tiny;

pub use crate::common::*;

/// 150 ids, which cross a segment of attention.
pub fn long_prompt() -> Vec<u32> {
    seeded(77, 150)
}
