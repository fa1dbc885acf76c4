//! What a caller asks for, and what it gets.

use std::ops::AddAssign;
use std::time::Duration;

use outcore_text::{Grammar, Tokenizer};
use serde::{Deserialize, Serialize};

use super::sampler::Sampling;
use crate::error::{Error, within};
use crate::model::Model;

#[derive(Clone, Debug)]
pub struct Request {
    /// The whole sequence so far. What has already been computed of it is reused.
    pub prompt: Vec<u32>,
    /// Without a limit, the answer goes on to an end token or to the end of the context, the budget or the pool.
    pub max_tokens: Option<usize>,
    /// [`Model::sampling`] gives what the model's file asks for.
    pub sampling: Sampling,
    /// Never picks an end token, unless there is a grammar.
    pub ignore_eos: bool,
    /// How many of the best tokens to report at each position.
    pub top_logprobs: usize,
    /// Scores the prompt, with so many of the best tokens at each position. The cache has no logits, so the whole prompt
    /// is computed again. A sequence with a budget after a prefix refuses that.
    pub prompt_logprobs: Option<usize>,
    /// Ids that count as end tokens, beside the model's own. [`crate::Tokenizer::infill_ends`] gives those for code.
    pub end_tokens: Vec<u32>,
    /// Draws only tokens that the model is sure of, and otherwise ends the answer, as llama.cpp's `infill` sampler does.
    pub infill_sampler: bool,
    /// What the answer must follow. Tokens that it leaves no choice about are not drawn, and are computed in one step.
    pub grammar: Option<Grammar>,
    /// Is added to these ids' logits before a token is drawn.
    pub logit_bias: Vec<(u32, f32)>,
    /// For [`Generation::logits`].
    pub keep_logits: bool,
    /// Requests share computed context, in memory and on disk, only if their salts are equal. A sequence whose last
    /// request had another starts afresh; one with a budget after a prefix refuses that.
    pub cache_salt: Option<String>,
}

impl Request {
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling: Sampling::default(),
            ignore_eos: false,
            top_logprobs: 0,
            prompt_logprobs: None,
            end_tokens: Vec::new(),
            infill_sampler: false,
            grammar: None,
            logit_bias: Vec::new(),
            keep_logits: false,
            cache_salt: None,
        }
    }

    pub(crate) fn ends_at(&self, id: u32, tokenizer: &Tokenizer) -> bool {
        tokenizer.is_end(id) || self.end_tokens.contains(&id)
    }

    /// Checks all but the prompt.
    pub(crate) fn check(&self, model: &Model) -> Result<(), Error> {
        for &(id, bias) in &self.logit_bias {
            model.check_ids(&[id])?;
            within("a logit's bias", bias, -1000.0..=1000.0)?;
        }
        model.check_ids(&self.end_tokens)?;
        self.sampling.check()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A chunk of the prompt has been computed. Reused tokens count as done.
    Prefill { done: usize, total: usize },
    /// The texts add up to [`Generation::text`]. An end token has none, nor has the start of a character.
    Token { id: u32, text: String },
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// The model gave an end token.
    End,
    /// It reached [`Request::max_tokens`].
    Length,
    /// It reached the end of the context, of its sequence's budget, or of the room that the pool had.
    ContextFull,
    Cancelled,
}

/// How likely the model finds one token of a prompt, after those before it.
#[derive(Clone, Debug, PartialEq)]
pub struct PromptLogprob {
    pub logprob: f32,
    /// 1 for the best token. Of equals, the lower id comes first.
    pub rank: u32,
    /// The best ids, and their log probabilities.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Debug)]
pub struct Generation {
    pub text: String,
    /// With the end token, if there was one.
    pub tokens: Vec<u32>,
    /// For each token, if they were asked for: the best ids and their log probabilities, before any sampling.
    /// A token that a grammar forced has no logits: it is listed alone, with 0.
    pub top_logprobs: Vec<Vec<(u32, f32)>>,
    /// Beside those, each token's own.
    pub logprobs: Vec<f32>,
    /// If they were asked for: one for each token of the prompt but the first.
    pub prompt_logprobs: Vec<PromptLogprob>,
    /// If they were asked for: the row that the last token was drawn from, or with no tokens the one after the prompt.
    pub logits: Vec<f32>,
    pub stop: Stop,
    /// The tokens of the prompt that were not computed again.
    pub cached_tokens: usize,
    /// A hash of the bits of every logit that a token was chosen from.
    pub logits_digest: String,
    /// Unlike the answer itself, this depends on how long steps took.
    pub speculation: Speculation,
    /// From the request to the end of its prompt, which gives the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
}

/// What drafts have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speculation {
    /// The drafts that steps checked, and how many of them were right.
    pub drafted: usize,
    pub accepted: usize,
    /// The steps that gave a request tokens after its first.
    pub passes: usize,
    /// The tokens that the model itself computed after the prompt: one for each pass and each draft, and any that a
    /// grammar forced.
    pub computed: usize,
}

impl AddAssign for Speculation {
    fn add_assign(&mut self, more: Self) {
        self.drafted += more.drafted;
        self.accepted += more.accepted;
        self.passes += more.passes;
        self.computed += more.computed;
    }
}
