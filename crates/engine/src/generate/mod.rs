//! A request and its answer, and how a token is drawn from logits.

mod active_request;
mod infill_sampler;
pub(crate) mod logits;
mod model_sampling;
mod request;
mod sampler;

pub(crate) use self::active_request::{ActiveRequest, Positions, SavedRequest, StepOutput};
pub use self::request::{Event, Generation, PromptLogprob, Request, Speculation, Stop};
pub use self::sampler::Sampling;
