//! Speculative decoding: a drafter guesses the next tokens, and one step of the target model checks them all.
//!
//! A guess is accepted when it equals the token that the sampler draws from the target's own logits, so no drafter can
//! change a bit of the output. Only the time that it takes depends on what is here.

mod acceptance;
mod assistant;
mod draft_model;
mod draft_sequence;
mod draft_sequences;
mod draft_vocabulary;
mod drafter;
mod gaps;
mod length_policy;
mod model_drafter;
mod ngram;
mod output_matrix;
mod pairing;
mod rest_policy;
mod search;
mod self_draft;
mod speculator;
mod state_input;

pub(crate) use self::draft_model::{DraftModel, DraftRunner};
pub(crate) use self::drafter::{Chain, Drafter, Guess, Verified};
pub(crate) use self::search::{DraftCandidate, candidates, drafter_name};
pub(crate) use self::speculator::{Speculator, StepSize};
