//! Runs language models whose weights and context are larger than GPU memory.
//!
//! A [`Model`] is an open file. A [`Setup`] adds a device and a [`Plan`] under the budgets in [`Options`]; up to here
//! no weights are read, so bad input is refused at once. Loading a setup gives an [`Engine`], which answers a
//! [`Request`] on each of its sequences. Nothing here prints: what a user should be told is a [`Notice`].
//!
//! ```
//! use std::ops::ControlFlow::Continue;
//!
//! use outcore::{Model, Options, Request, Setup};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/test-data/tiny/llama.gguf");
//! let model = Model::open(path.as_ref())?;
//! let prompt = model.tokenizer()?.encode_prompt("The tide comes in when")?;
//! let options = Options { ram: Some("2GiB".parse()?), ..Options::default() };
//! let mut engine = Setup::new(&model, &options)?.load(&mut |_, _| Continue(()))?;
//!
//! let sequence = engine.sequence()?;
//! let request = Request { max_tokens: Some(8), ignore_eos: true, ..Request::new(prompt) };
//! let answer = engine.generate(sequence, request, &mut |_| Continue(()))?;
//! assert_eq!(answer.tokens.len(), 8);
//! println!("{}", answer.text);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! Many characters can share one model and one fixed pool of pages. Each then has a budget that cannot run out:
//!
//! ```
//! # use std::ops::ControlFlow::Continue;
//! # use outcore::{Error, Model, Options, Request, Restored, Setup};
//! # let model = Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/test-data/tiny/llama.gguf").as_ref())?;
//! let options = Options { pages: Some(40), parallel: 8, ..Options::default() };
//! let mut engine = Setup::new(&model, &options)?.load(&mut |_, _| Continue(()))?;
//! let tokenizer = model.tokenizer()?;
//! let world = engine.prefix(None, &tokenizer.encode_prompt("The harbour wakes before the town does.")?)?;
//! let baker = engine.prefix(Some(world), &tokenizer.encode(" You are the baker.")?)?;
//! let characters = [engine.sequence_with(Some(baker), Some(64))?, engine.sequence_with(Some(world), Some(64))?];
//! assert!(matches!(engine.sequence_with(Some(world), Some(480)), Err(Error::PoolFull(_))));
//!
//! for id in characters {
//!     let prompt = [engine.tokens(id)?, &tokenizer.encode(" Good morning.")?].concat();
//!     engine.submit(id, Request { max_tokens: Some(8), ..Request::new(prompt) })?;
//! }
//! while characters.iter().any(|&id| engine.is_running(id)) {
//!     engine.step()?;
//! }
//! let mut saved = Vec::new();
//! engine.save(characters[0], &mut saved)?;
//! let Restored::Sequence(copy) = engine.restore(&mut &saved[..])? else { unreachable!() };
//! assert_eq!(engine.finish(copy)?.text, engine.finish(characters[0])?.text);
//! # Ok::<_, Error>(())
//! ```
//!
//! A [`Stepper`] spreads each step over the frames of a game.

mod adapters;
mod allocation;
mod bench;
mod checksum;
mod context;
mod device;
mod doctor;
mod draft;
mod elastic;
mod error;
mod executor;
mod gate;
mod generation;
mod loader;
mod logits;
mod measure;
mod model;
mod model_sampling;
mod notice;
mod options;
mod packing;
mod perplexity;
mod planning;
mod profile;
mod request_ram;
mod sampler;
mod self_check;
mod sequences;
mod setup;
mod sleep;
mod statistics;
mod stepper;
mod tiers;
mod tuning;
mod workers;

pub use bench::{Bench, BenchReport};
pub use context::CacheOwner;
pub use context::store::{CachedContext, clear_cache, forget_model, list_cache};
pub use doctor::{Diagnosis, GpuDiagnosis, Health, doctor};
pub use draft::{Draft, Speculation};
pub use error::Error;
pub use generation::{Event, Generation, Request, Stop};
pub use model::Model;
pub use notice::Notice;
pub use options::{Device, Numerics, Options};
pub use outcore_cpu::{HeapTrimmer, Isa};
pub use outcore_formats::{BlockType, Error as FileError, IfExists, QUANTIZE_TYPES};
pub use outcore_memory::{
    Account, Bottleneck, Bytes, ContextSource, Entry, Estimate, PageCounts, Plan, PlanError, PoolFull, Rates, Traffic,
    Usage,
};
pub use outcore_models::Error as ModelError;
pub use outcore_ops::{Error as BackendError, KernelTime, KvType, Tier};
pub use outcore_text::{
    ChatTemplate, Conversation, Decoder, Error as TextError, Grammar, Message, Piece, Prompt, ReplyParser, Tokenizer,
    Tool, ToolCall, parse_json,
};
pub use outcore_vulkan::{Description, DeviceKind, Features};
pub use perplexity::{Divergence, Perplexity, PerplexityReport};
pub use request_ram::RequestRam;
pub use sampler::Sampling;
pub use sequences::{Engine, PrefixId, Restored, SequenceId, StateError};
pub use setup::Setup;
pub use statistics::Statistics;
pub use stepper::{StepState, Stepper};

/// Is told the bytes done and their total. Breaking stops the work with [`Error::Interrupted`].
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> std::ops::ControlFlow<()>;
