//! `/v1/completions`: text that is continued as it is, with no template, or up to a suffix.

use std::sync::Arc;

use outcore::Infill;
use serde_json::{Map, Value, json};

use super::chat::{StreamUsage, finish_reason};
use super::common::{self, FieldNames, MAX_LOGPROBS, token_ids};
use super::{Api, SseBuffer, merged, prompt_logprobs, refuse_unless, usage};
use crate::ServerState;
use crate::error::{ApiResult, MemoryUse};
use crate::field::Field;
use crate::footprint::escaped_length;
use crate::generation_request::{GenerationRequest, MAX_CHOICES, PromptSource, RawPrompt};
use crate::output::{BlockKind, Logprob, Reply, ReplyChange, RequestOutput};
use crate::scoring::Scoring;

const NAMES: FieldNames =
    FieldNames { prompt: "prompt", schema: "response_format", max_tokens: "max_tokens", max_temperature: 2.0 };
/// OpenAI's default for `max_tokens`, for this route alone.
const DEFAULT_TOKENS: usize = 16;

pub(crate) struct Completions {
    usage: StreamUsage,
    /// What each prompt's choices start with.
    echoes: Vec<String>,
    choices_per_prompt: usize,
}

fn prompts(field: &Field, vocabulary: usize) -> ApiResult<Vec<RawPrompt>> {
    let one = |field: Field| match field.value {
        Value::String(text) => Ok(RawPrompt::Text(text.clone())),
        Value::Array(_) => token_ids(&field, vocabulary).map(RawPrompt::Ids),
        _ => Err(field.expected("a string, a list of ids, or a list of either")),
    };
    match &field.value[0] {
        Value::String(_) | Value::Array(_) => field.list()?.map(one).collect(),
        _ => Ok(vec![one(field.clone())?]),
    }
}

impl Completions {
    fn echo(&self, output: &RequestOutput, choice: usize) -> &str {
        self.echoes.get(choice / output.choices_per_prompt).map_or("", |echo| echo)
    }
}

fn envelope(output: &RequestOutput, choices: Value) -> Value {
    let id = format!("cmpl-{}", output.id);
    json!({"id": id, "object": "text_completion", "created": output.created, "model": output.model, "choices": choices})
}

fn token(output: &RequestOutput, id: u32) -> String {
    String::from_utf8_lossy(output.token_bytes(id)).into_owned()
}

fn top_tokens(output: &RequestOutput, logprob: &Logprob) -> Value {
    let top = logprob.top.iter().copied().take(output.scoring.echoed.unwrap_or(usize::MAX));
    let mut by_text = Map::new();
    // Parts of characters all read as U+FFFD, and the likeliest stands for them.
    for (id, logprob) in top.chain([(logprob.id, logprob.logprob)]) {
        by_text.entry(token(output, id)).or_insert(logprob.into());
    }
    logprob.is_scored().then_some(by_text).into()
}

fn choice(output: &RequestOutput, index: usize, text: &str, new: &[Arc<Logprob>], reason: Option<&str>) -> Value {
    let logprobs = output.has_logprobs.then(|| {
        json!({
            "tokens": output.deferred.list(new, |output, it| token(output, it.id).into()),
            "token_logprobs": output.deferred.list(new, |_, it| it.is_scored().then_some(it.logprob).into()),
            "top_logprobs": output.deferred.list(new, top_tokens),
            "text_offset": output.deferred.list(new, |_, it| it.offset.into()),
        })
    });
    json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason})
}

impl Api for Completions {
    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        let tokenizer = state.tokenizer();
        let choices = common::choices(body)?;
        let unsupported = [("add_special_tokens", "true"), ("best_of", &choices.to_string())];
        refuse_unless(body, &unsupported)?;
        let prompts = prompts(&body.get("prompt"), tokenizer.vocabulary_size())?;
        if prompts.len() * choices > MAX_CHOICES {
            return Err(body.get("prompt").invalid(format_args!("their number times n may be at most {MAX_CHOICES}")));
        }
        let echoes = body.get("echo").flag(false)?;
        let logprobs = body.get("logprobs").count(0, MAX_LOGPROBS)?;
        let scoring = Scoring { echoed: logprobs.filter(|_| echoes), listed: common::prompt_logprobs(body)? };
        let suffix = Some(body.get("suffix").text_or_empty()?).filter(|suffix| !suffix.is_empty());
        if echoes && suffix.is_some() {
            return Err(body.get("echo").invalid("a prompt with a suffix cannot be echoed; leave out one of them"));
        }
        let end_tokens = suffix.map(|_| common::infill_ends("suffix", state)).transpose()?.unwrap_or_default();
        let infill = suffix.map(|suffix| Infill { suffix: suffix.into(), ..Infill::default() });
        let spelled = |prompt: &RawPrompt| match prompt {
            RawPrompt::Text(_) => 0,
            RawPrompt::Ids(ids) => ids.iter().map(|&id| tokenizer.bytes(id).len()).sum(),
        };
        let echoed = prompts.iter().filter(|_| echoes).map(spelled).sum();
        state.budget.queued.check_size(echoed).map_err(MemoryUse::Queue.error())?;
        let echoes = prompts.iter().filter(|_| echoes).map(|prompt| match prompt {
            RawPrompt::Text(text) => text.clone(),
            RawPrompt::Ids(ids) => tokenizer.decode(ids),
        });
        let api = Self { usage: StreamUsage::read(body)?, echoes: echoes.collect(), choices_per_prompt: choices };
        let request = common::generation_request(
            body,
            state,
            &NAMES,
            PromptSource::Completion { prompts, infill, schema: common::schema(body)? },
        )?;
        let max_tokens = request.max_tokens.or(common::limit(body, &NAMES).is_absent().then_some(DEFAULT_TOKENS));
        let echo_characters =
            api.echoes.iter().filter(|_| logprobs.is_some()).map(|echo| echo.chars().count()).collect();
        Ok((api, GenerationRequest { choices, logprobs, scoring, echo_characters, end_tokens, max_tokens, ..request }))
    }

    fn held_bytes(&self) -> usize {
        self.echoes.iter().map(String::capacity).sum()
    }

    fn echoed_bytes(&self) -> usize {
        // Each choice's echo is copied on its way into the response.
        2 * self.choices_per_prompt * self.echoes.iter().map(|echo| escaped_length(echo)).sum::<usize>()
    }

    fn full_response(&self, output: &RequestOutput) -> Value {
        let whole = |(index, reply): (usize, &Reply)| {
            let text = self.echo(output, index).to_owned() + &reply.joined(&BlockKind::Text);
            merged(choice(output, index, &text, &reply.logprobs, finish_reason(reply)), prompt_logprobs(output, reply))
        };
        merged(
            envelope(output, output.replies.iter().enumerate().map(whole).collect()),
            json!({"usage": usage(output)}),
        )
    }

    fn start(&self, output: &RequestOutput, out: &mut SseBuffer) {
        self.ping(out);
        for index in (0..output.replies.len()).filter(|_| !self.echoes.is_empty() && !output.has_logprobs) {
            let echo = choice(output, index, self.echo(output, index), &[], None);
            self.usage.chunk(envelope(output, json!([echo])), out);
        }
    }

    fn change(&self, output: &RequestOutput, index: usize, change: ReplyChange, out: &mut SseBuffer) {
        let reply = &output.replies[index];
        let text = match change {
            ReplyChange::Grew(text) => text,
            ReplyChange::Finished => "",
            ReplyChange::Opened | ReplyChange::Closed => return,
        };
        // An echo with logprobs waits for them, and so comes with the first text.
        let is_first = reply.blocks.iter().map(|block| block.text.len()).sum::<usize>() == text.len();
        let echo = if is_first && output.has_logprobs { self.echo(output, index) } else { "" };
        let choice = choice(output, index, &[echo, text].concat(), reply.new_logprobs(), finish_reason(reply));
        self.usage.chunk(envelope(output, json!([choice])), out);
    }

    fn end(&self, output: &RequestOutput, out: &mut SseBuffer) {
        self.usage.end(output, envelope(output, json!([])), out);
    }
}
