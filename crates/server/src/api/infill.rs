//! llama.cpp's `/infill`: the code between a prefix and a suffix, as llama.vim and llama.vscode ask for it.

use std::time::Duration;

use outcore::{Sampling, Snippet};
use serde_json::{Value, json};

use super::common::{self, FieldNames};
use super::{Api, SseBuffer};
use crate::ServerState;
use crate::error::ApiResult;
use crate::field::Field;
use crate::generation_request::{GenerationRequest, PromptSource, RawPrompt};
use crate::line_limits::LineLimits;
use crate::output::{BlockKind, ChoiceOutcome, FinishReason, ReplyChange, RequestOutput};

const NAMES: FieldNames =
    FieldNames { prompt: "input_prefix", schema: "json_schema", max_tokens: "n_predict", max_temperature: 2.0 };
/// The samplers, in the only order in which they run.
const SAMPLERS: [&str; 6] = ["penalties", "top_k", "top_p", "min_p", "temperature", "infill"];
/// These do nothing, since their settings are refused.
const IDLE_SAMPLERS: [&str; 4] = ["dry", "top_n_sigma", "typ_p", "xtc"];
const MAX_RESPONSE_FIELDS: usize = 64;

pub(crate) struct Infill {
    /// The only fields that a response is to have, such as `timings/prompt_n`, unless there are none.
    response_fields: Vec<String>,
}

fn snippet(field: &Field) -> ApiResult<Snippet> {
    // Editors send when they took each snippet.
    field.get("time").use_all();
    let file_name = field.get("filename").optional(Field::text)?.unwrap_or("tmp").into();
    Ok(Snippet { file_name, text: field.get("text").text()?.into() })
}

/// Turns off the samplers that the list leaves out.
fn choose_samplers(field: &Field, request: &mut GenerationRequest) -> ApiResult<()> {
    let mut names: Vec<&str> = field.list()?.map(|name| name.text()).collect::<ApiResult<_>>()?;
    names.retain(|name| !IDLE_SAMPLERS.contains(name));
    let mut in_order = SAMPLERS.iter();
    if !names.iter().all(|name| in_order.any(|known| known == name)) {
        return Err(field.invalid(format_args!("give some of these, in this order: {}", SAMPLERS.join(", "))));
    }
    let given = request.sampling;
    request.sampling = Sampling {
        repeat_last_n: if names.contains(&"penalties") { given.repeat_last_n } else { 0 },
        top_k: if names.contains(&"top_k") { given.top_k } else { 0 },
        top_p: if names.contains(&"top_p") { given.top_p } else { 1.0 },
        min_p: if names.contains(&"min_p") { given.min_p } else { 0.0 },
        temperature: if names.contains(&"temperature") { given.temperature } else { 1.0 },
        ..given
    };
    request.infill_sampler = names.contains(&"infill");
    Ok(())
}

fn line_limits(body: &Field) -> ApiResult<LineLimits> {
    // llama.cpp has no such limit either.
    body.get("t_max_prompt_ms").integer(-1..=i64::MAX)?;
    let milliseconds = body.get("t_max_predict_ms").integer(-1..=i64::MAX)?.filter(|&limit| limit > 0);
    let least_indent = body.get("n_indent").count(0, usize::MAX)?.unwrap_or(0);
    Ok(LineLimits::new(least_indent, milliseconds.map(|limit| Duration::from_millis(limit as u64))))
}

fn timings(prompt_tokens: usize, outcome: &ChoiceOutcome) -> Value {
    let ratio = |amount: f64, per: f64| if per > 0.0 { amount / per } else { 0.0 };
    let mut timings = json!({"cache_n": outcome.cached_tokens});
    let prompt = ("prompt", prompt_tokens - outcome.cached_tokens, outcome.prefill_time);
    for (phase, tokens, time) in [prompt, ("predicted", outcome.tokens, outcome.decode_time)] {
        let seconds = time.as_secs_f64();
        timings[format!("{phase}_n")] = tokens.into();
        timings[format!("{phase}_ms")] = (1000.0 * seconds).into();
        timings[format!("{phase}_per_token_ms")] = ratio(1000.0 * seconds, tokens as f64).into();
        timings[format!("{phase}_per_second")] = ratio(tokens as f64, seconds).into();
    }
    timings
}

impl Infill {
    /// The last object of a choice that has finished.
    fn result(&self, output: &RequestOutput, index: usize, content: &str) -> Value {
        let outcome = output.replies[index].outcome.as_ref().expect("the choice has finished");
        let (stop_type, stopping_word) = match &outcome.reason {
            FinishReason::End => ("eos", ""),
            FinishReason::StopString(word) => ("word", &**word),
            FinishReason::Length | FinishReason::ContextFull => ("limit", ""),
        };
        let result = json!({
            "index": index, "content": content, "stop": true, "model": output.model,
            "stop_type": stop_type, "stopping_word": stopping_word,
            "truncated": outcome.reason == FinishReason::ContextFull,
            "tokens_evaluated": output.prompt_tokens, "tokens_predicted": outcome.tokens,
            "tokens_cached": output.prompt_tokens + outcome.tokens.saturating_sub(1),
            "timings": timings(output.prompt_tokens, outcome),
        });
        if self.response_fields.is_empty() {
            return result;
        }
        let found = |path: &String| Some((path.clone(), result.pointer(&format!("/{path}"))?.clone()));
        self.response_fields.iter().filter_map(found).collect()
    }
}

impl Api for Infill {
    fn read_own(body: &Field, state: &ServerState) -> ApiResult<(Self, GenerationRequest)> {
        let prompts = vec![RawPrompt::Text(body.get("input_prefix").text()?.into())];
        let infill = outcore::Infill {
            typed: body.get("prompt").text_or_empty()?.into(),
            suffix: body.get("input_suffix").text()?.into(),
            snippets: Some(body.get("input_extra").objects()?.iter().map(snippet).collect::<ApiResult<_>>()?),
        };
        let source = PromptSource::Completion { prompts, infill: Some(infill), schema: common::schema(body)? };
        let mut request = GenerationRequest {
            choices: common::choices(body)?,
            end_tokens: common::infill_ends("model", state)?,
            line_limits: line_limits(body)?,
            ..common::generation_request(body, state, &NAMES, source)?
        };
        body.get("samplers").optional(|samplers| choose_samplers(samplers, &mut request))?;

        let paths = body.get("response_fields");
        if paths.list()?.len() > MAX_RESPONSE_FIELDS {
            return Err(paths.invalid(format_args!("give at most {MAX_RESPONSE_FIELDS}")));
        }
        let response_fields = paths.list()?.map(|path| path.text().map(String::from)).collect::<ApiResult<_>>()?;
        Ok((Self { response_fields }, request))
    }

    fn held_bytes(&self) -> usize {
        self.response_fields.iter().map(|path| size_of::<String>() + path.len()).sum()
    }

    fn full_response(&self, output: &RequestOutput) -> Value {
        let whole = |index: usize| self.result(output, index, &output.replies[index].joined(&BlockKind::Text));
        if output.replies.len() == 1 { whole(0) } else { (0..output.replies.len()).map(whole).collect() }
    }

    fn start(&self, _: &RequestOutput, out: &mut SseBuffer) {
        self.ping(out);
    }

    fn change(&self, output: &RequestOutput, index: usize, change: ReplyChange, out: &mut SseBuffer) {
        match change {
            ReplyChange::Grew(text) => out.data(json!({"index": index, "content": text, "stop": false})),
            ReplyChange::Finished => out.data(self.result(output, index, "")),
            ReplyChange::Opened | ReplyChange::Closed => {}
        }
    }

    fn end(&self, _: &RequestOutput, _: &mut SseBuffer) {}
}
