//! The public face of a loaded model: its sequences and their requests.
//!
//! `state` admits a request, `step` moves all running requests on, `prefixes` shares frozen starts, `snapshot` saves
//! and restores, and `stepper` spreads a step over frames.

mod preemption;
mod prefixes;
mod sleep;
mod snapshot;
mod state;
mod step;
mod stepper;

pub use self::snapshot::Restored;
pub use self::state::Engine;
pub use self::stepper::{StepState, Stepper};
