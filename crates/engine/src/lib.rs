//! Runs language models whose weights and context are larger than GPU memory.
//!
//! A [`Model`] is an open file. A [`Setup`] adds a device and a [`Plan`] under the budgets in [`Options`]; up to here
//! no weights are read, so bad input is refused at once. Loading a setup gives an [`Engine`], which answers a
//! [`Request`] on each of its sequences. Nothing here prints: what a user should be told is a [`Notice`].
//!
//! ```no_run
//! use std::ops::ControlFlow::Continue;
//!
//! use outcore::{Model, Options, Request, Setup};
//!
//! # fn main() -> Result<(), outcore::Error> {
//! let model = Model::open("model.gguf".as_ref())?;
//! let prompt = model.tokenizer()?.encode_prompt("The tide comes in when")?;
//! let mut engine = Setup::new(&model, &Options::default())?.load(&mut |_, _| Continue(()))?;
//! let sequence = engine.sequence()?;
//! let request = Request { max_tokens: Some(32), ..Request::new(prompt) };
//! println!("{}", engine.generate(sequence, request, &mut |_| Continue(()))?.text);
//! # Ok(())
//! # }
//! ```

mod adapters;
mod allocation;
mod bench;
mod context;
mod device;
mod doctor;
mod elastic;
mod error;
mod executor;
mod generation;
mod loader;
mod logits;
mod measure;
mod model;
mod notice;
mod options;
mod packing;
mod perplexity;
mod profile;
mod sampler;
mod self_check;
mod sequences;
mod setup;
mod sleep;
mod statistics;
mod system;
mod tiers;
mod tuning;
mod workers;

pub use bench::{Bench, BenchReport};
pub use context::store::{CachedContext, clear_cache, list_cache};
pub use doctor::{Diagnosis, GpuDiagnosis, Health, doctor};
pub use error::Error;
pub use generation::{Event, Generation, Request, Stop};
pub use model::Model;
pub use notice::Notice;
pub use options::{Device, Numerics, Options};
pub use outcore_cpu::Isa;
pub use outcore_formats::{BlockType, QUANTIZE_TYPES};
pub use outcore_memory::{
    Account, Bottleneck, Bytes, ContextSource, Entry, Estimate, PageCounts, Plan, PlanError, PoolFull, Rates, Traffic,
    Usage,
};
pub use outcore_ops::{KernelTime, KvType, Tier};
pub use outcore_text::{
    ChatTemplate, Conversation, Decoder, Error as TextError, Grammar, Message, Piece, Prompt, ReplyParser, Tokenizer,
    Tool, ToolCall,
};
pub use outcore_vulkan::{Description, DeviceKind, Features};
pub use perplexity::{Divergence, Perplexity, PerplexityReport};
pub use sampler::Sampling;
pub use sequences::{Engine, PrefixId, Restored, SequenceId, StateError};
pub use setup::Setup;
pub use statistics::Statistics;

/// Is told the bytes done and their total. Breaking stops the work with [`Error::Interrupted`].
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> std::ops::ControlFlow<()>;
