//! Model architectures as lists of operations.
//!
//! [`build`] turns a model's settings and the shapes of its tensors into a [`Graph`]. Each architecture is one file
//! that strings shared blocks together. A block's `load` checks its tensors against the settings, and its `apply` adds
//! its operations. To add an architecture, write such a file and list it in `ARCHITECTURES`.

mod architectures;
mod blocks;
mod error;
mod rope;
mod source;
mod unsupported;

use outcore_formats::ModelFile;
use outcore_ops::Graph;

use architectures::{granitemoe, llama, qwen3, qwen3moe};
pub use error::Error;
use source::Source;

type Build = fn(&Source<'_>) -> Result<Graph, Error>;

/// By the value of `general.architecture`.
const ARCHITECTURES: [(&str, Build); 4] = [
    ("llama", llama::build),
    ("qwen3", qwen3::build),
    ("qwen3moe", qwen3moe::build),
    ("granitemoe", granitemoe::build),
];

/// Lists the operations of the model in `file`, without reading its weights.
///
/// A file with a tensor or a feature that the graph would leave out is refused: it would run, and answer wrongly.
pub fn build(file: &ModelFile) -> Result<Graph, Error> {
    let model = Source::new(file)?;
    let Some((_, build)) = ARCHITECTURES.iter().find(|(name, _)| *name == model.architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(Error::Architecture { name: model.architecture.into(), known });
    };
    unsupported::check_settings(&model)?;
    let graph = build(&model)?;
    unsupported::check_tensors(file, &graph)?;
    Ok(graph)
}
