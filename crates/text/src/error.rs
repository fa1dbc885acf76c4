use std::path::PathBuf;

/// Why a tokenizer or a chat template could not be used. The message gives the cause, then the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the tokenizer's files is missing or malformed.
    #[error("cannot read {}: {cause}\n  download the model again, with its tokenizer files", path.display())]
    File { path: PathBuf, cause: String },
    /// A `tokenizer.*` key has a value of the wrong type.
    #[error(transparent)]
    Setting(#[from] outcore_formats::Error),
    /// The vocabulary is incomplete, or contradicts itself.
    #[error("the model's tokenizer is damaged: {0}\n  download or convert the model again")]
    Damaged(String),
    /// The tokenizer is of a kind that is not implemented.
    #[error("{what} is not supported\n  use a model with {supported}")]
    Unsupported { what: String, supported: String },
    /// GGUF has no name for the way that this tokenizer splits text.
    #[error("GGUF has no name for this model's pre-tokenizer\n  run the model from its safetensors folder instead")]
    UnnamedSplitting,
    /// The model came without a chat template.
    #[error(
        "this model has no chat template\n  use --raw to continue plain text, or give its publisher's \
         chat_template.jinja with --chat-template-file"
    )]
    NoTemplate,
    /// The model has no tokens for the prefix, the suffix and the middle.
    #[error(
        "this model has no tokens to fill in the middle (FIM)\n  use a model that was trained for it, such as Qwen2.5-Coder"
    )]
    NoInfill,
    /// The template does not compile, or failed while it ran.
    #[error("the chat template failed: {0}\n  give another with --chat-template-file")]
    Template(String),
    /// The template raised an exception of its own, or the conversation cannot be put to it.
    #[error("the chat template refuses these messages: {0}\n  change the messages, or give --chat-template-file")]
    Refused(String),
    /// The grammar does not compile, or an answer took it past the limits on its work.
    #[error("cannot enforce the schema or grammar: {0}\n  correct it, or make it simpler")]
    Grammar(String),
    /// The work would pass the limit on memory that its caller set.
    #[error("this text needs at least {needed} bytes of working memory\n  shorten it, or allow more")]
    Memory { needed: usize },
}

impl Error {
    pub(crate) fn grammar(cause: impl ToString) -> Self {
        // The lines after the first quote the whole source.
        Self::Grammar(cause.to_string().lines().next().unwrap_or_default().chars().take(300).collect())
    }

    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }

    pub(crate) fn unsupported(what: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into(), supported: "a BPE tokenizer, byte-level or SentencePiece's".into() }
    }
}
