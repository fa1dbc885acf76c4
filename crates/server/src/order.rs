//! What every API's request comes to, and the tasks that it makes.

use std::sync::Arc;

use outcore::{Conversation, Error, Grammar, Prompt, ReplyParser, Request, Sampling, TextError};
use serde_json::Value;

use crate::Shared;
use crate::error::Failure;
use crate::field::Read;

/// The most answers to one request.
pub(crate) const MAX_CHOICES: usize = 128;
/// The most bytes of JSON in a schema.
const MAX_SCHEMA: usize = 256 << 10;

pub(crate) enum Source {
    Chat(Conversation),
    /// Texts to continue, with the schema of what follows.
    Raw(Vec<Raw>, Option<Value>),
}

pub(crate) enum Raw {
    Text(String),
    Ids(Vec<u32>),
}

pub(crate) struct Order {
    pub source: Source,
    /// The field that the prompt came from, and the one for a schema.
    pub prompt_field: &'static str,
    pub schema_field: &'static str,
    pub model: String,
    pub adapter: Option<usize>,
    /// For each prompt.
    pub choices: usize,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub ignore_eos: bool,
    pub logit_bias: Vec<(u32, f32)>,
    /// How many of the best tokens to list beside each token's log probability.
    pub logprobs: Option<usize>,
    pub stops: Vec<String>,
    pub cache_salt: Option<String>,
    pub stream: bool,
}

/// One answer that is to be made. Choices share their prompt until they run.
pub(crate) struct Choice {
    request: Arc<Request>,
    number: u32,
    pub parser: ReplyParser,
    pub adapter: Option<usize>,
    pub logprobs: Option<usize>,
}

impl Choice {
    pub fn request(&self) -> Request {
        Request { sampling: Sampling { choice: self.number, ..self.request.sampling }, ..Request::clone(&self.request) }
    }

    pub fn prompt_tokens(&self) -> usize {
        self.request.prompt.len()
    }
}

impl Order {
    pub fn prompts(&self, shared: &Shared) -> Read<Vec<Prompt>> {
        let (Source::Chat(Conversation { schema, .. }) | Source::Raw(_, schema)) = &self.source;
        let (tokenizer, has_tools) =
            (shared.tokenizer(), matches!(&self.source, Source::Chat(it) if !it.tools.is_empty()));
        let failed = |error: TextError| {
            let field = match error {
                TextError::Grammar(_) if has_tools && schema.iter().all(|it| Grammar::json(tokenizer, it).is_ok()) => {
                    "tools"
                }
                TextError::Grammar(_) => self.schema_field,
                _ => self.prompt_field,
            };
            Failure::of_input(field, error)
        };
        if schema.as_ref().is_some_and(|schema| schema.to_string().len() > MAX_SCHEMA) {
            let message = format!("the schema is larger than the limit of {} KiB; make it smaller", MAX_SCHEMA >> 10);
            return Err(Failure::invalid(self.schema_field, message));
        }
        match (&self.source, &shared.settings.template) {
            (Source::Chat(conversation), Some(template)) => {
                Ok(vec![template.prompt(tokenizer, conversation).map_err(failed)?])
            }
            (Source::Chat(_), None) => Err(Failure::invalid(
                self.prompt_field,
                "this model has no chat template; use /v1/completions, or start the server with --chat-template-file",
            )),
            (Source::Raw(texts, _), _) => {
                let grammar =
                    schema.as_ref().map(|schema| Grammar::json(tokenizer, schema)).transpose().map_err(failed)?;
                let prompt = |raw: &Raw| {
                    let ids = match raw {
                        Raw::Text(text) => tokenizer.encode_prompt(text).map_err(failed)?,
                        Raw::Ids(ids) => ids.clone(),
                    };
                    Ok(Prompt::raw(ids, grammar.clone()))
                };
                texts.iter().map(prompt).collect()
            }
        }
    }

    /// Refuses all that the engine would, so that no stream starts for a bad request. Returns the prompts' tokens too.
    pub fn choices(&self, shared: &Shared) -> Read<(Vec<Choice>, usize)> {
        let Self { max_tokens, sampling, ignore_eos, adapter, logprobs, .. } = *self;
        let (mut choices, mut tokens) = (Vec::new(), 0);
        let check = |ids: &[u32], context| -> Result<(), Error> { shared.model.check_prompt(ids, context) };
        for &(id, _) in &self.logit_bias {
            check(&[id], 1).map_err(|error| Failure::of_input("logit_bias", error))?;
        }
        for Prompt { ids: prompt, grammar, parser } in self.prompts(shared)? {
            check(&prompt, shared.context).map_err(|error| Failure::of_input(self.prompt_field, error))?;
            tokens += prompt.len();
            let (top_logprobs, logit_bias) = (logprobs.map_or(0, |best| best.max(1)), self.logit_bias.clone());
            let request =
                Request { max_tokens, sampling, ignore_eos, top_logprobs, grammar, logit_bias, ..Request::new(prompt) };
            let request = Request { cache_salt: self.cache_salt.clone(), ..request };
            let (request, parser) = (Arc::new(request), parser.stopping_at(&self.stops));
            let choice =
                |number| Choice { request: request.clone(), number, parser: parser.clone(), adapter, logprobs };
            choices.extend((0..self.choices as u32).map(choice));
        }
        Ok((choices, tokens))
    }
}
