//! The fields that several APIs have, and those that clients of llama.cpp and vLLM add to them.

use outcore::{Conversation, Message, Sampling};
use serde_json::{Map, Value, json};

use super::history::History;
use super::thinking::{self, ThinkingDefault};
use super::tools::CallForms;
use crate::error::{ApiError, ApiResult};
use crate::field::Field;
use crate::generation_request::{GenerationRequest, MAX_CHOICES, PromptSource};
use crate::line_limits::LineLimits;
use crate::scoring::Scoring;
use crate::{ServerState, random};

pub(super) const MAX_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_SALT_BYTES: usize = 1024;

pub(crate) fn token_ids(list: &Field, vocabulary: usize) -> ApiResult<Vec<u32>> {
    list.list()?.map(|id| Ok(id.count(0, vocabulary - 1)?.ok_or_else(|| id.expected("an id"))? as u32)).collect()
}

/// How an API differs in the fields that all have. Where a request lacks one, another API's name for it counts.
pub(super) struct FieldNames {
    pub prompt: &'static str,
    pub schema: &'static str,
    pub max_tokens: &'static str,
    pub max_temperature: f64,
}

pub(super) fn limit<'a>(body: &Field<'a>, names: &FieldNames) -> Field<'a> {
    body.any(&[names.max_tokens, "max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"])
}

/// A generation request for one choice, with no logprobs.
pub(super) fn generation_request(
    body: &Field,
    state: &ServerState,
    names: &FieldNames,
    source: PromptSource,
) -> ApiResult<GenerationRequest> {
    let settings = &state.settings;
    let model = body.get("model").text_or_empty()?;
    let named = settings.named_adapters.iter().find(|(name, _)| name == model);
    let limit = limit(body, names);
    let format = body.any(&["response_format", "json_schema"]);
    // For llama.cpp's clients, -1 is no limit.
    let max_tokens = if *limit.value == -1 { None } else { limit.count(0, usize::MAX)?.or(settings.max_tokens) };
    Ok(GenerationRequest {
        source,
        prompt_field: names.prompt,
        schema_field: if format.is_absent() { names.schema } else { "response_format" },
        model: named.map_or(&settings.name, |(name, _)| name).clone(),
        adapter: named.map(|&(_, index)| index).or(settings.adapter),
        choices: 1,
        max_tokens,
        sampling: sampling(body, state, names.max_temperature)?,
        ignore_eos: body.get("ignore_eos").flag(false)?,
        logit_bias: logit_bias(&body.get("logit_bias"))?,
        logprobs: None,
        scoring: Scoring::default(),
        echo_characters: Vec::new(),
        stops: stops(body)?,
        end_tokens: Vec::new(),
        line_limits: LineLimits::default(),
        infill_sampler: false,
        cache_salt: body.get("cache_salt").optional(cache_salt)?,
        stream: body.get("stream").flag(false)?,
    })
}

fn sampling(body: &Field, state: &ServerState, max_temperature: f64) -> ApiResult<Sampling> {
    let defaults = state.settings.sampling;
    let seed = body.get("seed");
    let number = |keys: &[&str], range, default| Ok(body.agreed(keys)?.number(range)?.unwrap_or(default));
    let count = |key, unlimited, default| {
        Ok(body.get(key).integer(-1..=i64::MAX)?.map_or(default, |count| count.try_into().unwrap_or(unlimited)))
    };
    let seed = match seed.value.as_u64() {
        None => seed.integer(i64::MIN..=i64::MAX)?.map_or(state.settings.seed, |it| (it != -1).then_some(it as u64)),
        seed => seed,
    };
    Ok(Sampling {
        temperature: number(&["temperature"], 0.0..=max_temperature, defaults.temperature)?,
        top_k: count("top_k", 0, defaults.top_k)?,
        top_p: number(&["top_p"], 0.0..=1.0, defaults.top_p)?,
        min_p: number(&["min_p"], 0.0..=1.0, defaults.min_p)?,
        repeat_penalty: number(&["repeat_penalty", "repetition_penalty"], 0.01..=100.0, defaults.repeat_penalty)?,
        presence_penalty: number(&["presence_penalty"], -2.0..=2.0, defaults.presence_penalty)?,
        frequency_penalty: number(&["frequency_penalty"], -2.0..=2.0, defaults.frequency_penalty)?,
        repeat_last_n: count("repeat_last_n", usize::MAX, defaults.repeat_last_n)?,
        seed: seed.unwrap_or_else(random),
        choice: 0,
    })
}

fn logit_bias(field: &Field) -> ApiResult<Vec<(u32, f32)>> {
    let entry = |key: &String| {
        let id = key.parse().map_err(|_| field.invalid("its keys must be token ids"))?;
        Ok((id, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    field.optional(Field::object)?.into_iter().flat_map(Map::keys).map(entry).collect()
}

fn cache_salt(field: &Field) -> ApiResult<String> {
    let salt = field.text()?;
    if salt.len() > MAX_SALT_BYTES {
        return Err(field.invalid(format_args!("give at most {MAX_SALT_BYTES} bytes")));
    }
    Ok(salt.into())
}

/// The stop strings under OpenAI's name and under Anthropic's.
fn stops(body: &Field) -> ApiResult<Vec<String>> {
    let mut stops = Vec::new();
    for field in [body.get("stop"), body.get("stop_sequences")] {
        let items = if field.value.is_string() { vec![field.clone()] } else { field.list()?.collect() };
        for item in items {
            let stop = item.text()?;
            if stops.iter().any(|earlier| earlier == stop) {
                continue;
            } else if stops.len() == MAX_STOPS || stop.len() > MAX_STOP_BYTES {
                let limits = format_args!("give at most {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each");
                return Err(field.invalid(limits));
            }
            stops.push(stop.to_owned());
        }
    }
    Ok(stops)
}

/// The ids that end a middle. If the model cannot fill one in, the error names `param`.
pub(super) fn infill_ends(param: &str, state: &ServerState) -> ApiResult<Vec<u32>> {
    Ok(state.tokenizer().infill_ends().map_err(|error| ApiError::of_input(param, error))?.into())
}

/// vLLM's `prompt_logprobs`, which has no place in a stream.
pub(super) fn prompt_logprobs(body: &Field) -> ApiResult<Option<usize>> {
    let field = body.get("prompt_logprobs");
    if !field.is_absent() && body.get("stream").flag(false)? {
        return Err(field.invalid("a stream cannot carry these; leave out stream"));
    }
    field.count(0, MAX_LOGPROBS)
}

/// `n`, or llama.cpp's `n_cmpl`.
pub(super) fn choices(body: &Field) -> ApiResult<usize> {
    Ok(body.agreed(&["n", "n_cmpl"])?.count(1, MAX_CHOICES)?.unwrap_or(1))
}

/// The conversation that a `history` and the rest of its request come to. If the conversation `continues`, its last
/// message is the start of the reply.
pub(super) fn conversation(
    body: &Field,
    history: History,
    thinks: ThinkingDefault,
    continues: bool,
) -> ApiResult<(Conversation, CallForms)> {
    history.refuse_unsupported(continues)?;
    let History { mut messages, tools, effort, .. } = history;
    if let Some(instruction) = verbosity(body)? {
        let opening = messages.iter().take_while(|message| ["system", "developer"].contains(&&*message.role)).count();
        messages.insert(opening, Message::new("system", instruction));
    }
    let variables = thinking::variables(body, effort.as_ref(), thinks)?;
    let mut conversation =
        Conversation { messages, schema: schema(body)?, variables, continues, ..Conversation::default() };
    let forms = tools.offer(body, &mut conversation)?;
    Ok((conversation, forms))
}

/// Open models have no setting for verbosity, so they are told in words.
fn verbosity(body: &Field) -> ApiResult<Option<&'static str>> {
    let field = Field::agreeing([body.get("verbosity"), body.get("text").section()?.get("verbosity")])?;
    Ok(match field.optional(|it| it.one_of(&["low", "medium", "high"]))? {
        Some("low") => Some("Keep your answers brief."),
        Some("high") => Some("Give thorough, detailed answers."),
        _ => None,
    })
}

/// The schema of the answer, from any API's field for it. A schema narrows a `json_object` beside it, and two schemas
/// must be the same.
pub(super) fn schema(body: &Field) -> ApiResult<Option<Value>> {
    let formats = [
        body.get("response_format"),
        body.get("text").section()?.get("format"),
        body.get("output_config").section()?.get("format"),
        body.get("output_format"),
    ];
    let mut schemas = Vec::new();
    let mut wants_object = false;
    for format in formats.into_iter().filter(|format| !format.is_absent()) {
        format.object()?;
        let kind = format.get("type").one_of(&["text", "json_object", "json_schema"])?;
        if kind == "text" {
            continue;
        }
        let schema = format.nested_or_self("json_schema").section()?.get("schema");
        if kind == "json_schema" || !format.value["json_schema"].is_null() {
            schema.object()?;
        }
        wants_object |= kind == "json_object";
        schemas.push(schema.section()?);
    }
    schemas.push(body.get("json_schema").section()?);
    let schema = Field::agreeing(schemas)?;
    // The empty schema takes any JSON.
    let is_open = schema.value.as_object().is_none_or(Map::is_empty);
    Ok(match wants_object && is_open {
        true => Some(json!({"type": "object"})),
        false => (!schema.is_absent()).then(|| schema.value.clone()),
    })
}
