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
//! # let path = outcore_test_models::tiny("llama");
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
//! # let model = Model::open(outcore_test_models::tiny("llama").as_ref())?;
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
//! A [`Stepper`] spreads each step over the frames of a game. Several models share one device and one set of budgets
//! through a [`Runtime`].

mod checksum;
mod derived_file;
mod diagnostics;
mod disk_cache;
mod engine;
mod error;
mod generate;
mod json_file;
mod kv;
mod load;
mod model;
mod notice;
mod options;
mod progress;
mod rig;
mod runner;
mod runtime;
mod scheduler;
mod sequence;
mod setup;
mod several_cards;
mod shared_pool;
mod speculative;

pub use diagnostics::{
    Bench, BenchReport, Diagnosis, Divergence, DraftBenchRow, GpuDiagnosis, Health, Perplexity, PerplexityReport,
    Statistics, doctor,
};
pub use disk_cache::{CachedContext, clear_cache, forget_model, list_cache};
pub use engine::{Engine, Restored, StepState, Stepper};
pub use error::{Error, StateError};
pub use generate::{Event, Generation, PromptLogprob, Request, Sampling, Speculation, Stop};
pub use model::Model;
pub use notice::Notice;
pub use options::{CacheOwner, Device, Devices, Draft, Numerics, Options, OtherCard, RequestRam};
pub use outcore_cpu::Isa;
pub use outcore_formats::{BlockType, Error as FileError, IfExists, QUANTIZE_TYPES};
pub use outcore_memory::{
    Account, Bottleneck, Bytes, ContextSource, Entry, Estimate, PageCounts, Plan, PlanError, PoolFull, Rates, Traffic,
    Usage,
};
pub use outcore_models::Error as ModelError;
pub use outcore_ops::{Error as BackendError, KernelTime, KvType, Tier};
pub use outcore_system::HeapTrimmer;
pub use outcore_text::{
    ChatTemplate, Conversation, Decoder, Error as TextError, Grammar, Infill, Message, Piece, Prompt, ReplyParser,
    Snippet, Tokenizer, Tool, ToolCall, parse_json,
};
pub use outcore_vulkan::{Description, DeviceKind, Features, Workaround};
pub use progress::Progress;
pub use rig::Rig;
pub use runner::CardUse;
pub use runtime::Runtime;
pub use sequence::{PrefixId, SequenceId};
pub use setup::Setup;
