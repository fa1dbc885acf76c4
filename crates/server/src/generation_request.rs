//! The generation request that every API's body becomes, and the choices that it asks for.

use axum::http::StatusCode;
use outcore::{Conversation, Error, Grammar, Infill, Prompt, ReplyParser, Request, Sampling, TextError};
use serde_json::Value;

use crate::ServerState;
use crate::error::{ApiError, ApiResult};
use crate::footprint::Footprint;
use crate::line_limits::LineLimits;
use crate::output::Logprob;
use crate::preprocessing::ScratchBudget;
use crate::scoring::Scoring;

/// The most choices of one request.
pub(crate) const MAX_CHOICES: usize = 128;
/// The most bytes of JSON in a schema.
const MAX_SCHEMA: usize = 256 << 10;
/// A running choice's records in the worker and the engine.
const RUNNING_BYTES: usize = 4 << 10;
/// A parser may hold back all of its text, in a string that grows.
const PARSER_COPIES: usize = 2;
/// Room is reserved for a choice of up to so many tokens, of so many bytes each. A longer one is charged as it grows.
const RESERVED_TOKENS: usize = 4096;
const USUAL_TOKEN_BYTES: usize = 4;
/// A conversation becomes JSON, then the template's values, and then a text that grows; and a text that spells a
/// control token is rendered again.
const RENDERED_TEXT_COPIES: usize = 8;
const RENDERED_STRUCTURE_COPIES: usize = 3;

pub(crate) enum PromptSource {
    Chat(Conversation),
    /// Texts to continue, with the schema of what follows.
    Completion {
        prompts: Vec<RawPrompt>,
        /// With this, each prompt is the prefix of a middle to fill in.
        infill: Option<Infill>,
        schema: Option<Value>,
    },
}

pub(crate) enum RawPrompt {
    Text(String),
    Ids(Vec<u32>),
}

pub(crate) struct GenerationRequest {
    pub source: PromptSource,
    /// The field that the prompt came from, and the one for a schema.
    pub prompt_field: &'static str,
    pub schema_field: &'static str,
    pub model: String,
    pub adapter: Option<usize>,
    /// The number of choices for each prompt.
    pub choices: usize,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub ignore_eos: bool,
    pub logit_bias: Vec<(u32, f32)>,
    /// How many of the likeliest tokens to list beside each token's log probability.
    pub logprobs: Option<usize>,
    pub scoring: Scoring,
    /// The length of each prompt's echo, if that has logprobs.
    pub echo_characters: Vec<usize>,
    pub stops: Vec<String>,
    /// See [`Request::end_tokens`].
    pub end_tokens: Vec<u32>,
    pub line_limits: LineLimits,
    pub infill_sampler: bool,
    pub cache_salt: Option<String>,
    pub stream: bool,
}

/// The choices that a request asks for. They share its prompts and settings until they run.
pub(crate) struct Choices {
    prompts: Vec<Prompt>,
    /// The number of choices for each prompt.
    per_prompt: usize,
    /// The engine's request, without the prompt and the grammar.
    settings: Request,
    stops: Vec<String>,
    adapter: Option<usize>,
    logprobs: Option<usize>,
    scoring: Scoring,
    echo_characters: Vec<usize>,
    line_limits: LineLimits,
    /// The bytes of the tools: the parser keeps them, and the API keeps how to name their calls.
    tools_bytes: usize,
    context: usize,
}

/// What the engine and the parser hold of a choice, beside the ids and the text that the engine's plan has.
pub(crate) struct ChoiceGrowth {
    grammar: Option<Grammar>,
    /// As [`GenerationRequest::logprobs`].
    pub logprobs: Option<usize>,
}

impl ChoiceGrowth {
    /// The bytes held after `tokens` tokens, which have `text` bytes of text.
    pub fn bytes(&self, tokens: usize, text: usize) -> usize {
        let grammar_bytes = self.grammar.as_ref().map_or(0, |grammar| grammar.answer_bytes(tokens));
        grammar_bytes + tokens * self.logprobs.map_or(0, Logprob::bytes) + PARSER_COPIES * text
    }
}

/// One choice, ready to be submitted to the engine.
pub(crate) struct Choice {
    pub request: Request,
    pub parser: ReplyParser,
    pub adapter: Option<usize>,
    pub growth: ChoiceGrowth,
    pub line_limits: LineLimits,
    /// See [`GenerationRequest::echo_characters`].
    pub echo_characters: Option<usize>,
}

impl Choices {
    pub fn count(&self) -> usize {
        self.prompts.len() * self.per_prompt
    }

    pub fn get(&self, index: usize) -> Choice {
        let Prompt { ids, grammar, parser } = self.prompts[index / self.per_prompt].clone();
        let sampling = Sampling { choice: (index % self.per_prompt) as u32, ..self.settings.sampling };
        let request = Request { prompt: ids, grammar, sampling, ..self.settings.clone() };
        let parser = parser.stopping_at(&self.stops);
        let echo_characters = self.echo_characters.get(index / self.per_prompt).copied();
        Choice {
            request,
            parser,
            adapter: self.adapter,
            growth: self.growth(),
            line_limits: self.line_limits,
            echo_characters,
        }
    }

    /// The tokens of all prompts, each counted once.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|prompt| prompt.ids.len()).sum()
    }

    /// The grammar, which all prompts share.
    fn grammar(&self) -> Option<&Grammar> {
        self.prompts.first()?.grammar.as_ref()
    }

    fn settings_bytes(&self) -> usize {
        let texts = self.stops.iter().chain(&self.settings.cache_salt);
        size_of_val(&self.settings.logit_bias[..])
            + texts.map(|text| 2 * size_of::<String>() + text.len()).sum::<usize>()
    }

    /// The bytes that the choices share, from queueing until the last has ended.
    pub fn held_bytes(&self) -> usize {
        let prompts = self.prompts.iter().map(|prompt| size_of::<Prompt>() + size_of::<u32>() * prompt.ids.capacity());
        let grammar = self.grammar().map_or(0, Grammar::shared_bytes);
        prompts.sum::<usize>() + grammar + self.tools_bytes + self.settings_bytes()
    }

    fn growth(&self) -> ChoiceGrowth {
        ChoiceGrowth { grammar: self.grammar().cloned(), logprobs: self.logprobs }
    }

    fn running_bytes(&self, tokens: usize) -> usize {
        let longest = self.prompts.iter().map(|prompt| prompt.ids.len()).max().unwrap_or_default();
        let answer = self.growth().bytes(tokens, tokens * USUAL_TOKEN_BYTES);
        RUNNING_BYTES + self.settings_bytes() + self.scoring.bytes(longest) + answer
    }

    /// The bytes that the prompts' logprobs come to hold in the replies.
    pub fn scored_bytes(&self) -> usize {
        self.per_prompt * self.scoring.lists() * self.scoring.bytes(self.prompt_tokens())
    }

    /// The bytes that each choice holds beyond those when it starts.
    pub fn starting_bytes(&self) -> usize {
        self.running_bytes(0)
    }

    /// The bytes to reserve for each choice.
    pub fn expected_bytes(&self) -> usize {
        let shortest = self.prompts.iter().map(|prompt| prompt.ids.len()).min().unwrap_or_default();
        let max_tokens = self.settings.max_tokens.unwrap_or(usize::MAX).min(self.context + 1 - shortest);
        self.running_bytes(max_tokens.min(RESERVED_TOKENS))
    }
}

impl GenerationRequest {
    /// The length of the schemas that the request's grammar is made from, if it has a grammar.
    fn schema_len(&self) -> Option<usize> {
        match &self.source {
            PromptSource::Chat(conversation) => conversation.needs_grammar().then(|| conversation.schema_len()),
            PromptSource::Completion { schema, .. } => schema.as_ref().map(Grammar::schema_len),
        }
    }

    pub fn prompts(&self, state: &ServerState, scratch: &ScratchBudget) -> ApiResult<Vec<Prompt>> {
        let (PromptSource::Chat(Conversation { schema, .. }) | PromptSource::Completion { schema, .. }) = &self.source;
        let tokenizer = state.tokenizer();
        let has_tools = matches!(&self.source, PromptSource::Chat(it) if !it.tools.is_empty());
        let failed = |error: TextError| {
            let field = match error {
                TextError::Grammar(_) if has_tools && schema.iter().all(|it| Grammar::json(tokenizer, it).is_ok()) => {
                    "tools"
                }
                TextError::Grammar(_) => self.schema_field,
                _ => self.prompt_field,
            };
            scratch.failure(field, error)
        };
        if schema.as_ref().is_some_and(|schema| schema.to_string().len() > MAX_SCHEMA) {
            let message = format!("the schema is larger than the limit of {} KiB; make it smaller", MAX_SCHEMA >> 10);
            return Err(ApiError::invalid(self.schema_field, message));
        }
        scratch.take(self.schema_len().map_or(0, Grammar::compile_bytes))?;
        match (&self.source, &state.settings.template) {
            (PromptSource::Chat(conversation), Some(template)) => {
                let Footprint { text, structure } = Footprint::of_conversation(conversation);
                scratch.take(RENDERED_TEXT_COPIES * text + RENDERED_STRUCTURE_COPIES * structure)?;
                let mut prompt = template.prompt_within(tokenizer, conversation, scratch.left()).map_err(failed)?;
                prompt.ids.shrink_to_fit();
                scratch.take(size_of_val(&prompt.ids[..]))?;
                Ok(vec![prompt])
            }
            (PromptSource::Chat(_), None) => Err(ApiError::invalid(
                self.prompt_field,
                "this model has no chat template; use /v1/completions, or start the server with --chat-template-file",
            )),
            (PromptSource::Completion { prompts, infill, .. }, _) => {
                let grammar =
                    schema.as_ref().map(|schema| Grammar::json(tokenizer, schema)).transpose().map_err(failed)?;
                let prompt = |raw: &RawPrompt| {
                    let memory = scratch.left();
                    let ids = match (raw, infill) {
                        (RawPrompt::Text(text), None) => {
                            tokenizer.encode_within(text, memory).map(|ids| tokenizer.with_bos(ids))
                        }
                        (RawPrompt::Ids(ids), None) => Ok(ids.clone()),
                        (RawPrompt::Text(text), Some(infill)) => tokenizer
                            .encode_source(text, memory)
                            .and_then(|ids| tokenizer.infill_prompt(&ids, infill, memory)),
                        (RawPrompt::Ids(ids), Some(infill)) => tokenizer.infill_prompt(ids, infill, memory),
                    };
                    let mut ids = ids.map_err(failed)?;
                    ids.shrink_to_fit();
                    scratch.take(size_of_val(&ids[..]))?;
                    Ok(Prompt::raw(ids, grammar.clone()))
                };
                prompts.iter().map(prompt).collect()
            }
        }
    }

    /// For a chat that there is no memory to render, returns the error that makes an agent shorten it, if its messages'
    /// own tokens already pass the context.
    fn too_long(&self, state: &ServerState, memory: usize) -> Option<ApiError> {
        let PromptSource::Chat(conversation) = &self.source else { return None };
        let texts = conversation.messages.iter().map(|message| &message.content);
        let tokens =
            texts.filter_map(|text| state.tokenizer().encode_within(text, memory).ok()).map(|ids| ids.len()).sum();
        let error = Error::PromptTooLong { tokens, context: state.context };
        (tokens > state.context).then(|| ApiError::of_input(self.prompt_field, error))
    }

    /// Makes the prompts. Refuses all that the engine would, so that no stream starts for a bad request.
    pub fn choices(&self, state: &ServerState, scratch: &ScratchBudget) -> ApiResult<Choices> {
        let Self { max_tokens, sampling, ignore_eos, adapter, logprobs, scoring, line_limits, infill_sampler, .. } =
            *self;
        let check = |ids: &[u32], context| -> Result<(), Error> { state.model.check_prompt(ids, context) };
        for &(id, _) in &self.logit_bias {
            check(&[id], 1).map_err(|error| ApiError::of_input("logit_bias", error))?;
        }
        let memory = scratch.left();
        let prompts = self.prompts(state, scratch).map_err(|failure| match failure.status {
            StatusCode::PAYLOAD_TOO_LARGE if scratch.is_final => self.too_long(state, memory).unwrap_or(failure),
            _ => failure,
        })?;
        for prompt in &prompts {
            check(&prompt.ids, state.context).map_err(|error| ApiError::of_input(self.prompt_field, error))?;
        }
        let settings = Request {
            max_tokens,
            sampling,
            ignore_eos,
            top_logprobs: logprobs.map_or(0, |top| top.max(1)),
            prompt_logprobs: scoring.top(),
            end_tokens: self.end_tokens.clone(),
            infill_sampler,
            logit_bias: self.logit_bias.clone(),
            cache_salt: self.cache_salt.clone(),
            ..Request::new(Vec::new())
        };
        let tools_bytes = match &self.source {
            PromptSource::Chat(conversation) => 2 * Footprint::of_tools(&conversation.tools).bytes(),
            PromptSource::Completion { .. } => 0,
        };
        Ok(Choices {
            prompts,
            per_prompt: self.choices,
            settings,
            stops: self.stops.clone(),
            adapter,
            logprobs,
            scoring,
            echo_characters: self.echo_characters.clone(),
            line_limits,
            tools_bytes,
            context: state.context,
        })
    }
}
