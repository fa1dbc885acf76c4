//! How long work reports its progress, and is stopped.

use std::ops::ControlFlow;

/// Is told the bytes done and their total. Breaking stops the work with [`crate::Error::Interrupted`].
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> ControlFlow<()>;
