//! The KV cache: the pages of all of a model's sequences, in VRAM, in RAM, in the spill file and in the disk cache.
//!
//! `outcore_memory::PagePool` decides which page goes where, and which is evicted. This module carries that out.

mod backlog;
mod cache;
mod cache_key;
mod page_tables;
mod slab_ahead;
mod spill;
#[cfg(test)]
mod tests;
mod write_back;

pub(crate) use self::cache::{Fetched, KvCache};
pub(crate) use self::cache_key::{CacheKey, Purpose};
pub(crate) use self::page_tables::{PageLists, PageTables, PlannedCapture};
pub(crate) use self::spill::{PageReader, is_crowded_out};
