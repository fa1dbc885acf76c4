//! What every API's request comes to, and the tasks that it makes.

use axum::http::StatusCode;
use outcore::{Conversation, Error, Grammar, Prompt, ReplyParser, Request, Sampling, TextError};
use serde_json::Value;

use crate::Shared;
use crate::answer::Logprob;
use crate::error::Failure;
use crate::field::Read;
use crate::footprint::Footprint;
use crate::preparation::Allowance;

/// The most answers to one request.
pub(crate) const MAX_CHOICES: usize = 128;
/// The most bytes of JSON in a schema.
const MAX_SCHEMA: usize = 256 << 10;
/// A running choice's records in the worker and the engine.
const RUNNING_BYTES: usize = 4 << 10;
/// A parser may hold back all of its text, in a string that grows.
const PARSER_COPIES: usize = 2;
/// Room is reserved for an answer of up to so many tokens, of so many bytes each. A longer one is charged as it grows.
const RESERVED_TOKENS: usize = 4096;
const USUAL_TOKEN_BYTES: usize = 4;
/// A conversation becomes JSON, then the template's values, and then a text that grows; and a text that spells a
/// control token is rendered again.
const RENDERED_TEXT_COPIES: usize = 8;
const RENDERED_STRUCTURE_COPIES: usize = 3;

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

/// The answers that a request asks for. They share its prompts and settings until they run.
pub(crate) struct Choices {
    prompts: Vec<Prompt>,
    /// For each prompt.
    each: usize,
    /// All but the prompt and the grammar.
    settings: Request,
    stops: Vec<String>,
    adapter: Option<usize>,
    logprobs: Option<usize>,
    /// The parser keeps the tools, and the API how to name their calls.
    tools_bytes: usize,
    context: usize,
}

/// What the engine and the parser hold of an answer, beside the ids and the text that the engine's plan has.
pub(crate) struct Growth {
    grammar: Option<Grammar>,
    logprobs: Option<usize>,
}

impl Growth {
    /// For so many `tokens`, with so many bytes of `text`.
    pub fn bytes(&self, tokens: usize, text: usize) -> usize {
        let history = self.grammar.as_ref().map_or(0, |grammar| grammar.answer_bytes(tokens));
        history + tokens * self.logprobs.map_or(0, Logprob::bytes) + PARSER_COPIES * text
    }
}

/// One answer that is to be made.
pub(crate) struct Choice {
    pub request: Request,
    pub parser: ReplyParser,
    pub adapter: Option<usize>,
    pub logprobs: Option<usize>,
    pub growth: Growth,
}

impl Choices {
    pub fn count(&self) -> usize {
        self.prompts.len() * self.each
    }

    pub fn get(&self, index: usize) -> Choice {
        let Prompt { ids, grammar, parser } = self.prompts[index / self.each].clone();
        let sampling = Sampling { choice: (index % self.each) as u32, ..self.settings.sampling };
        let request = Request { prompt: ids, grammar, sampling, ..self.settings.clone() };
        let parser = parser.stopping_at(&self.stops);
        Choice { request, parser, adapter: self.adapter, logprobs: self.logprobs, growth: self.growth() }
    }

    /// Of each prompt once.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.ids.len()).sum()
    }

    /// All prompts have the same one.
    fn grammar(&self) -> Option<&Grammar> {
        self.prompts.first()?.grammar.as_ref()
    }

    fn settings_bytes(&self) -> usize {
        let texts = self.stops.iter().chain(&self.settings.cache_salt);
        size_of_val(&self.settings.logit_bias[..])
            + texts.map(|text| 2 * size_of::<String>() + text.len()).sum::<usize>()
    }

    /// What they hold from the queue to the end of the last.
    pub fn held_bytes(&self) -> usize {
        let prompts = self.prompts.iter().map(|prompt| size_of::<Prompt>() + size_of::<u32>() * prompt.ids.capacity());
        let grammar = self.grammar().map_or(0, Grammar::shared_bytes);
        prompts.sum::<usize>() + grammar + self.tools_bytes + self.settings_bytes()
    }

    fn growth(&self) -> Growth {
        Growth { grammar: self.grammar().cloned(), logprobs: self.logprobs }
    }

    fn running_bytes(&self, tokens: usize) -> usize {
        RUNNING_BYTES + self.settings_bytes() + self.growth().bytes(tokens, tokens * USUAL_TOKEN_BYTES)
    }

    /// What each holds beyond that when it starts.
    pub fn starting_bytes(&self) -> usize {
        self.running_bytes(0)
    }

    /// What to reserve for each.
    pub fn expected_bytes(&self) -> usize {
        let shortest = self.prompts.iter().map(|prompt| prompt.ids.len()).min().unwrap_or_default();
        let most = self.settings.max_tokens.unwrap_or(usize::MAX).min(self.context + 1 - shortest);
        self.running_bytes(most.min(RESERVED_TOKENS))
    }
}

impl Order {
    /// The length of the schemas that its grammar is made from, if it has one.
    fn schema_len(&self) -> Option<usize> {
        match &self.source {
            Source::Chat(conversation) => conversation.needs_grammar().then(|| conversation.schema_len()),
            Source::Raw(_, schema) => schema.as_ref().map(Grammar::schema_len),
        }
    }

    pub fn prompts(&self, shared: &Shared, allowance: &Allowance) -> Read<Vec<Prompt>> {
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
            allowance.failure(field, error)
        };
        if schema.as_ref().is_some_and(|schema| schema.to_string().len() > MAX_SCHEMA) {
            let message = format!("the schema is larger than the limit of {} KiB; make it smaller", MAX_SCHEMA >> 10);
            return Err(Failure::invalid(self.schema_field, message));
        }
        allowance.take(self.schema_len().map_or(0, Grammar::compile_bytes))?;
        match (&self.source, &shared.settings.template) {
            (Source::Chat(conversation), Some(template)) => {
                let Footprint { text, structure } = Footprint::of_conversation(conversation);
                allowance.take(RENDERED_TEXT_COPIES * text + RENDERED_STRUCTURE_COPIES * structure)?;
                let mut prompt = template.prompt_within(tokenizer, conversation, allowance.left()).map_err(failed)?;
                prompt.ids.shrink_to_fit();
                allowance.take(size_of_val(&prompt.ids[..]))?;
                Ok(vec![prompt])
            }
            (Source::Chat(_), None) => Err(Failure::invalid(
                self.prompt_field,
                "this model has no chat template; use /v1/completions, or start the server with --chat-template-file",
            )),
            (Source::Raw(texts, _), _) => {
                let grammar =
                    schema.as_ref().map(|schema| Grammar::json(tokenizer, schema)).transpose().map_err(failed)?;
                let prompt = |raw: &Raw| {
                    let mut ids = match raw {
                        Raw::Text(text) => {
                            tokenizer.with_bos(tokenizer.encode_within(text, allowance.left()).map_err(failed)?)
                        }
                        Raw::Ids(ids) => ids.clone(),
                    };
                    ids.shrink_to_fit();
                    allowance.take(size_of_val(&ids[..]))?;
                    Ok(Prompt::raw(ids, grammar.clone()))
                };
                texts.iter().map(prompt).collect()
            }
        }
    }

    /// For a chat that there is no memory to render: the error that makes an agent shorten it, if its messages' own
    /// tokens already pass the context.
    fn too_long(&self, shared: &Shared, memory: usize) -> Option<Failure> {
        let Source::Chat(conversation) = &self.source else { return None };
        let texts = conversation.messages.iter().map(|message| &message.content);
        let tokens =
            texts.filter_map(|text| shared.tokenizer().encode_within(text, memory).ok()).map(|ids| ids.len()).sum();
        let error = Error::PromptTooLong { tokens, context: shared.context };
        (tokens > shared.context).then(|| Failure::of_input(self.prompt_field, error))
    }

    /// Refuses all that the engine would, so that no stream starts for a bad request.
    pub fn choices(&self, shared: &Shared, allowance: &Allowance) -> Read<Choices> {
        let Self { max_tokens, sampling, ignore_eos, adapter, logprobs, .. } = *self;
        let check = |ids: &[u32], context| -> Result<(), Error> { shared.model.check_prompt(ids, context) };
        for &(id, _) in &self.logit_bias {
            check(&[id], 1).map_err(|error| Failure::of_input("logit_bias", error))?;
        }
        let memory = allowance.left();
        let prompts = self.prompts(shared, allowance).map_err(|failure| match failure.status {
            StatusCode::PAYLOAD_TOO_LARGE => self.too_long(shared, memory).unwrap_or(failure),
            _ => failure,
        })?;
        for prompt in &prompts {
            check(&prompt.ids, shared.context).map_err(|error| Failure::of_input(self.prompt_field, error))?;
        }
        let settings = Request {
            max_tokens,
            sampling,
            ignore_eos,
            top_logprobs: logprobs.map_or(0, |best| best.max(1)),
            logit_bias: self.logit_bias.clone(),
            cache_salt: self.cache_salt.clone(),
            ..Request::new(Vec::new())
        };
        let tools_bytes = match &self.source {
            Source::Chat(conversation) => 2 * Footprint::of_tools(&conversation.tools).bytes(),
            Source::Raw(..) => 0,
        };
        Ok(Choices {
            prompts,
            each: self.choices,
            settings,
            stops: self.stops.clone(),
            adapter,
            logprobs,
            tools_bytes,
            context: shared.context,
        })
    }
}
