//! What can go wrong.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, RangeInclusive};
use std::path::{Path, PathBuf};

use outcore_memory::{Bytes, PlanError, PoolFull};

/// The version of saved states that this release writes.
pub(crate) const STATE_VERSION: u32 = 1;

/// Each message has the cause on its first line, and the way out on its second.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of a model's other cards cannot take its part.
    #[error("on {name}, {cause}")]
    OnCard { name: String, cause: Box<Error> },
    #[error(transparent)]
    File(outcore_formats::Error),
    #[error(transparent)]
    Model(#[from] outcore_models::Error),
    #[error(transparent)]
    Text(#[from] outcore_text::Error),
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// A sequence, a prefix or a request was not admitted, and nothing has changed.
    #[error(transparent)]
    PoolFull(#[from] PoolFull),
    #[error(transparent)]
    State(#[from] StateError),
    #[error(transparent)]
    Backend(outcore_ops::Error),
    /// An option is outside its range.
    #[error("{name} cannot be {found}\n  set it to {expected}")]
    Option { name: &'static str, found: String, expected: String },
    #[error(
        "the model's file asks for sampling with {setting}, which outcore does not support\n  \
         give --no-model-sampling, and choose the sampling with flags"
    )]
    ModelSampling { setting: String },
    #[error("cannot use vulkan:{index}: {cause}\n  see `outcore doctor` for the devices, or use --device cpu")]
    NoDevice { index: usize, cause: String },
    #[error("even the GPU's plainest kernels fail the self-check: {cause}\n  update its driver, or use --device cpu")]
    SelfCheck { cause: String },
    #[error("cannot tell how much RAM is available\n  set --ram")]
    UnknownRam,
    #[error(
        "this model needs at least {} of RAM, and the limit on the address space leaves {}\n  \
         raise that limit (ulimit -v or -d), or use --ram in its place",
        needed.rounded_up(), available.rounded_down()
    )]
    AddressSpace { needed: Bytes, available: Bytes },
    #[error("the prompt has no tokens\n  give some text to start from")]
    EmptyPrompt,
    #[error(
        "the prompt of {tokens} tokens exceeds the available context size of {context}\n  \
         shorten it, or raise --ctx-size"
    )]
    PromptTooLong { tokens: usize, context: usize },
    #[error("there is no token {id}: this model's ids are below {vocabulary}\n  use ids from its own tokenizer")]
    UnknownToken { id: u32, vocabulary: usize },
    #[error("all {0} sequences are in use\n  release one, or raise --parallel")]
    NoFreeSequence(usize),
    /// Nothing has changed.
    #[error(
        "this request needs {needed} tokens after its prefix, and the sequence's budget is {budget}\n  \
         ask for fewer, or reset the sequence"
    )]
    PastBudget { needed: usize, budget: usize },
    #[error(
        "the prompt does not start with the {prefix} tokens of the sequence's prefix\n  \
         give the whole sequence as the prompt, or reset it"
    )]
    LeavesPrefix { prefix: usize },
    #[error("frozen prefixes may have {most} tokens in all\n  release one, or raise --parallel")]
    TooManyPrefixes { most: usize },
    #[error("cannot use the cache in {}: {cause}\n  check the folder, or set --cache-dir", folder.display())]
    Cache { folder: PathBuf, cause: std::io::Error },
    #[error("the text has {tokens} tokens, and one chunk has {context}\n  give a longer text, or lower --ctx-size")]
    TextTooShort { tokens: usize, context: usize },
    #[error("with --base, each model gets half of the budgets: {0}")]
    HalfBudgets(PlanError),
    #[error("the two models have different tokens, so they cannot be compared\n  give a --base of the same family")]
    OtherVocabulary,
    #[error(
        "an adapter changes {0}, which this model cannot adapt as it runs\n  merge the adapter into its model first"
    )]
    NotAdaptable(String),
    /// The drafter that was asked for does not suit the model.
    #[error("{cause}\n  {way}")]
    Draft { cause: String, way: String },
    #[error("{0}\n  raise that budget, or use --draft ngram")]
    DrafterTooLarge(String),
    #[error("a step is under way\n  run it to its end first")]
    Busy,
    #[error("there is no adapter {index}: {count} are loaded\n  count from 0, in the order of the options")]
    NoAdapter { index: usize, count: usize },
    #[error("this sequence or prefix has been released\n  start another")]
    Released,
    #[error("this sequence has no request\n  submit one first")]
    Idle,
    #[error(
        "the logits after {position} tokens are not finite numbers\n  \
         the weights may be damaged: download or convert the model again"
    )]
    NotFinite { position: usize },
    /// A progress function asked to stop.
    #[error("interrupted")]
    Interrupted,
}

impl From<outcore_formats::Error> for Error {
    fn from(error: outcore_formats::Error) -> Self {
        match error {
            outcore_formats::Error::Interrupted => Self::Interrupted,
            error => Self::File(error),
        }
    }
}

impl From<outcore_ops::Error> for Error {
    fn from(error: outcore_ops::Error) -> Self {
        match error {
            outcore_ops::Error::File(error) => error.into(),
            error => Self::Backend(error),
        }
    }
}

impl Error {
    /// Whether the GPU is gone for good. Only a new [`crate::Engine`] can go on.
    pub fn is_device_lost(&self) -> bool {
        matches!(self, Self::Backend(outcore_ops::Error::DeviceLost | outcore_ops::Error::CardLost { .. }))
    }

    /// Whether this engine can answer no more requests, because its device is lost or its model's file has changed.
    pub fn is_fatal(&self) -> bool {
        self.is_device_lost() || matches!(self, Self::File(outcore_formats::Error::Changed { .. }))
    }

    /// Whether the system refused memory that the budgets allow.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Backend(outcore_ops::Error::OutOfMemory { .. } | outcore_ops::Error::DriverFull(_)))
    }

    pub(crate) fn cache(folder: &Path) -> impl Fn(std::io::Error) -> Self {
        |cause| Self::Cache { folder: folder.into(), cause }
    }

    pub(crate) fn option(name: &'static str, found: impl Display, expected: impl Into<String>) -> Self {
        Self::Option { name, found: found.to_string(), expected: expected.into() }
    }
}

/// Why a saved state could not be written or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    #[error("this is not a saved outcore state\n  give bytes that `save` has written")]
    Foreign,
    #[error("this state has version {0} of the format, and this release reads up to {STATE_VERSION}\n  update outcore")]
    Newer(u32),
    #[error("the saved state is cut short\n  save it again, or start from its prompt")]
    Cut,
    #[error("the saved state is damaged\n  save it again, or start from its prompt")]
    Damaged,
    #[error("this state was saved with another model\n  load that model, or start from its prompt")]
    OtherModel,
    #[error("this state was saved with an adapter that is not loaded\n  load that adapter, or start from its prompt")]
    OtherAdapter,
    #[error("cannot read or write the saved state: {0}\n  check its file and its disk")]
    Io(io::Error),
}

impl From<io::Error> for StateError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Cut } else { Self::Io(error) }
    }
}

/// An error's first line, without its way out.
pub(crate) fn cause_of(error: &dyn std::error::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}

pub(crate) fn within<T: PartialOrd + Display>(
    name: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::option(name, value, format!("a number from {} to {}", range.start(), range.end())))
}

pub(crate) fn unless_interrupted(flow: ControlFlow<()>) -> Result<(), Error> {
    flow.continue_value().ok_or(Error::Interrupted)
}
