//! `/v1/completions`: text that is continued as it is, with no template.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::chat::{StreamUsage, finish_reason};
use super::reading::{self, MAX_LOGPROBS, Names, token_ids};
use super::{Api, Frames, merged, refuse_unless, usage};
use crate::Shared;
use crate::answer::{Answer, Change, Kind, Logprob, Reply};
use crate::error::{Failure, Need};
use crate::field::{Field, Read};
use crate::footprint::escaped_length;
use crate::order::{MAX_CHOICES, Order, Raw, Source};

const NAMES: Names = Names { prompt: "prompt", schema: "response_format", max_tokens: "max_tokens", hottest: 2.0 };
/// OpenAI's, for this route alone.
const DEFAULT_TOKENS: usize = 16;

pub(crate) struct Completions {
    usage: StreamUsage,
    /// What each prompt's choices start with.
    echoes: Vec<String>,
    choices_each: usize,
}

fn prompts(field: &Field, vocabulary: usize) -> Read<Vec<Raw>> {
    let one = |field: Field| match field.value {
        Value::String(text) => Ok(Raw::Text(text.clone())),
        Value::Array(_) => token_ids(&field, vocabulary).map(Raw::Ids),
        _ => Err(field.wants("a string, a list of ids, or a list of either")),
    };
    match &field.value[0] {
        Value::String(_) | Value::Array(_) => field.list()?.map(one).collect(),
        _ => Ok(vec![one(field.clone())?]),
    }
}

impl Completions {
    fn echo(&self, answer: &Answer, choice: usize) -> &str {
        self.echoes.get(choice / answer.choices_each).map_or("", |echo| echo)
    }
}

fn envelope(answer: &Answer, choices: Value) -> Value {
    let id = format!("cmpl-{}", answer.id);
    json!({"id": id, "object": "text_completion", "created": answer.created, "model": answer.model, "choices": choices})
}

fn token(answer: &Answer, id: u32) -> String {
    String::from_utf8_lossy(answer.token_bytes(id)).into_owned()
}

fn best_tokens(answer: &Answer, logprob: &Logprob) -> Value {
    let listed = logprob.best.iter().copied().chain([(logprob.id, logprob.logprob)]);
    listed.map(|(id, logprob)| (token(answer, id), logprob.into())).collect::<Map<_, _>>().into()
}

fn choice(answer: &Answer, index: usize, text: &str, new: &[Arc<Logprob>], reason: Option<&str>) -> Value {
    let logprobs = answer.has_logprobs.then(|| {
        json!({
            "tokens": answer.deferred.list(new, |answer, it| token(answer, it.id).into()),
            "token_logprobs": answer.deferred.list(new, |_, it| it.logprob.into()),
            "top_logprobs": answer.deferred.list(new, best_tokens),
            "text_offset": answer.deferred.list(new, |_, it| it.offset.into()),
        })
    });
    json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason})
}

impl Api for Completions {
    fn read_own(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        let (tokenizer, choices) = (shared.tokenizer(), reading::choices(body)?);
        let unsupported = [("add_special_tokens", "true"), ("best_of", &choices.to_string())];
        refuse_unless(body, &unsupported)?;
        let prompts = prompts(&body.get("prompt"), tokenizer.vocabulary_size())?;
        if prompts.len() * choices > MAX_CHOICES {
            return Err(body.get("prompt").fails(format_args!("their number times n may be at most {MAX_CHOICES}")));
        }
        let (echoes, logprobs) = (body.get("echo").flag(false)?, body.get("logprobs").count(0, MAX_LOGPROBS)?);
        if echoes && logprobs.is_some() {
            return Err(body.get("echo").fails("the prompt's logprobs are not supported; leave out echo or logprobs"));
        }
        let spelled = |prompt: &Raw| match prompt {
            Raw::Text(_) => 0,
            Raw::Ids(ids) => ids.iter().map(|&id| tokenizer.bytes(id).len()).sum(),
        };
        let echoed = prompts.iter().filter(|_| echoes).map(spelled).sum();
        shared.budget.queued.check_size(echoed).map_err(|shortage| Failure::of_shortage(Need::Queue, shortage))?;
        let echoes = prompts.iter().filter(|_| echoes).map(|prompt| match prompt {
            Raw::Text(text) => text.clone(),
            Raw::Ids(ids) => tokenizer.decode(ids),
        });
        let api = Self { usage: StreamUsage::read(body)?, echoes: echoes.collect(), choices_each: choices };
        let order = reading::order(body, shared, &NAMES, Source::Raw(prompts, reading::schema(body)?))?;
        let max_tokens = order.max_tokens.or(reading::limit(body, &NAMES).is_absent().then_some(DEFAULT_TOKENS));
        Ok((api, Order { choices, logprobs, max_tokens, ..order }))
    }

    fn held_bytes(&self) -> usize {
        self.echoes.iter().map(String::capacity).sum()
    }

    fn echoed_bytes(&self) -> usize {
        // Each choice's is copied on its way into the response.
        2 * self.choices_each * self.echoes.iter().map(|echo| escaped_length(echo)).sum::<usize>()
    }

    fn whole(&self, answer: &Answer) -> Value {
        let whole = |(index, reply): (usize, &Reply)| {
            let text = self.echo(answer, index).to_owned() + &reply.joined(&Kind::Text);
            choice(answer, index, &text, &reply.logprobs, finish_reason(reply))
        };
        merged(
            envelope(answer, answer.replies.iter().enumerate().map(whole).collect()),
            json!({"usage": usage(answer)}),
        )
    }

    fn start(&self, answer: &Answer, out: &mut Frames) {
        self.ping(out);
        for index in (0..answer.replies.len()).filter(|_| !self.echoes.is_empty()) {
            let echo = choice(answer, index, self.echo(answer, index), &[], None);
            self.usage.chunk(envelope(answer, json!([echo])), out);
        }
    }

    fn change(&self, answer: &Answer, index: usize, change: Change, out: &mut Frames) {
        let (reply, text) = match change {
            Change::Grew(text) => (&answer.replies[index], text),
            Change::Finished => (&answer.replies[index], ""),
            Change::Opened | Change::Closed => return,
        };
        let choice = choice(answer, index, text, reply.new_logprobs(), finish_reason(reply));
        self.usage.chunk(envelope(answer, json!([choice])), out);
    }

    fn end(&self, answer: &Answer, out: &mut Frames) {
        self.usage.end(answer, envelope(answer, json!([])), out);
    }
}
