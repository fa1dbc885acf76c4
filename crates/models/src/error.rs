//! Why a file does not make a model.

/// Each message has the cause on its first line, and the way out on its second.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    File(#[from] outcore_formats::Error),
    #[error("outcore does not run the architecture {name:?}\n  use a model whose architecture is among {known}")]
    Architecture { name: String, known: String },
    /// The file is sound, and needs something that outcore lacks.
    #[error("this model has {0}, which outcore does not support\n  use another model")]
    Unsupported(String),
    /// The file is sound, and holds this kind of drafter.
    #[error("this is {0}, which only drafts for another model\n  name that model, and give this one to --model-draft")]
    OnlyDrafts(&'static str),
    /// A drafter was made for another model.
    #[error("{0}\n  use a drafter of this model")]
    Mismatch(String),
    /// The file is whole, and its settings and tensors do not fit together as they do in the files that outcore reads.
    #[error("{0}\n  outcore does not read this layout: use another conversion of the model, with all of its files")]
    Inconsistent(String),
}
