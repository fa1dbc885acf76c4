//! A model's files and its graph, before any weights are read.

mod adapters;
mod file;
mod lora;
mod strips;

pub use self::file::Model;
pub(crate) use self::strips::arrange;
