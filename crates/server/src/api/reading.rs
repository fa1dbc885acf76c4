//! The fields that several APIs have, and those that clients of llama.cpp and vLLM add to them.

use outcore::{Conversation, Message, Sampling, Tool, ToolCall};
use serde_json::{Map, Value, json};

use crate::field::{Field, Read};
use crate::order::{Order, Source};
use crate::{Shared, random};

pub(super) const MAX_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_TOOLS: usize = 1024;
const MAX_NAME: usize = 128;

/// What would change an answer and is not implemented, each with the JSON that asks for nothing.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("allowed_token_ids", "null"),
    ("bad_words", "[]"),
    ("chat_template", "null"),
    ("documents", "[]"),
    ("dry_multiplier", "0"),
    ("dynatemp_range", "0"),
    ("ebnf", "null"),
    ("grammar", "\"\""),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("include_stop_str_in_output", "false"),
    ("length_penalty", "1"),
    ("lora", "[]"),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("moderation", "null"),
    ("regex", "null"),
    ("samplers", "null"),
    ("stop_token_ids", "[]"),
    ("structured_outputs", "null"),
    ("tfs_z", "1"),
    ("top_n_sigma", "-1"),
    ("truncate_prompt_tokens", "null"),
    ("typical_p", "1"),
    ("use_beam_search", "false"),
    ("xtc_probability", "0"),
];

pub(crate) fn refuse_unless(section: &Field, neutral: &[(&str, &str)]) -> Read<()> {
    for (key, json) in neutral {
        let (field, own): (_, Value) = (section.get(key), serde_json::from_str(json).expect("it is JSON"));
        if !field.is_absent() && *field.value != own && (own.as_f64().is_none() || own.as_f64() != field.value.as_f64())
        {
            return Err(field.fails("this is not supported; leave it out"));
        }
    }
    Ok(())
}

pub(crate) fn token_ids(list: &Field, vocabulary: usize) -> Read<Vec<u32>> {
    list.list()?.map(|id| Ok(id.count(0, vocabulary - 1)?.ok_or_else(|| id.wants("an id"))? as u32)).collect()
}

/// How an API differs in the fields that all have. Where a request lacks one, another API's name for it counts.
pub(super) struct Names {
    pub prompt: &'static str,
    pub schema: &'static str,
    pub max_tokens: &'static str,
    pub stop: &'static str,
    pub hottest: f64,
}

pub(super) fn limit<'a>(body: &Field<'a>, names: &Names) -> Field<'a> {
    body.any(&[names.max_tokens, "max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"])
}

/// An order for one choice, with no logprobs.
pub(super) fn order(body: &Field, shared: &Shared, names: &Names, source: Source) -> Read<Order> {
    refuse_unless(body, UNSUPPORTED)?;
    let (settings, model) = (&shared.settings, body.get("model").text_or_empty()?);
    let named = settings.named_adapters.iter().find(|(name, _)| name == model);
    let (limit, format) = (limit(body, names), body.any(&["response_format", "json_schema"]));
    // For llama.cpp's clients, -1 is no limit.
    let max_tokens = if *limit.value == -1 { None } else { limit.count(0, usize::MAX)?.or(settings.max_tokens) };
    Ok(Order {
        source,
        prompt_field: names.prompt,
        schema_field: if format.is_absent() { names.schema } else { "response_format" },
        model: named.map_or(&settings.name, |(name, _)| name).clone(),
        adapter: named.map(|&(_, index)| index).or(settings.adapter),
        choices: 1,
        max_tokens,
        sampling: sampling(body, shared, names.hottest)?,
        ignore_eos: body.get("ignore_eos").flag(false)?,
        logit_bias: logit_bias(&body.get("logit_bias"))?,
        logprobs: None,
        stops: stops(&body.any(&[names.stop, "stop", "stop_sequences"]))?,
        stream: body.get("stream").flag(false)?,
    })
}

fn sampling(body: &Field, shared: &Shared, hottest: f64) -> Read<Sampling> {
    let (own, seed) = (shared.settings.sampling, body.get("seed"));
    let number = |keys: &[&str], range, default| Ok(body.any(keys).number(range)?.unwrap_or(default));
    let count = |key, unlimited, default| {
        Ok(body.get(key).whole(-1..=i64::MAX)?.map_or(default, |count| count.try_into().unwrap_or(unlimited)))
    };
    let seed = match seed.value.as_u64() {
        None => seed.whole(i64::MIN..=i64::MAX)?.map_or(shared.settings.seed, |it| (it != -1).then_some(it as u64)),
        seed => seed,
    };
    Ok(Sampling {
        temperature: number(&["temperature"], 0.0..=hottest, own.temperature)?,
        top_k: count("top_k", 0, own.top_k)?,
        top_p: number(&["top_p"], 0.0..=1.0, own.top_p)?,
        min_p: number(&["min_p"], 0.0..=1.0, own.min_p)?,
        repeat_penalty: number(&["repeat_penalty", "repetition_penalty"], 0.01..=100.0, own.repeat_penalty)?,
        presence_penalty: number(&["presence_penalty"], -2.0..=2.0, own.presence_penalty)?,
        frequency_penalty: number(&["frequency_penalty"], -2.0..=2.0, own.frequency_penalty)?,
        repeat_last_n: count("repeat_last_n", usize::MAX, own.repeat_last_n)?,
        seed: seed.unwrap_or_else(random),
        choice: 0,
    })
}

fn logit_bias(field: &Field) -> Read<Vec<(u32, f32)>> {
    let entry = |key: &String| {
        let id = key.parse().map_err(|_| field.fails("its keys must be token ids"))?;
        Ok((id, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    field.optional(Field::object)?.into_iter().flat_map(Map::keys).map(entry).collect()
}

fn stops(field: &Field) -> Read<Vec<String>> {
    let items = if field.value.is_string() { vec![field.clone()] } else { field.list()?.collect() };
    let stops = items.iter().map(|item| item.text().map(String::from)).collect::<Read<Vec<_>>>()?;
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(field.fails(format_args!("give at most {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes each")));
    }
    Ok(stops)
}

/// A string, or parts that must all be text.
pub(super) fn content(field: &Field) -> Read<String> {
    match field.value {
        Value::Null | Value::String(_) => Ok(field.text_or_empty()?.into()),
        Value::Array(_) => Ok(field.objects()?.iter().map(text_part).collect::<Read<Vec<_>>>()?.join("\n")),
        _ => Err(field.wants("a string or a list of parts")),
    }
}

pub(super) fn text_part<'a>(part: &Field<'a>) -> Read<&'a str> {
    match part.get("type").text_or_empty()? {
        "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.get("text").text(),
        "refusal" => part.get("refusal").text(),
        "tool_reference" => part.get("tool_name").text(),
        _ => Err(part.get("type").wants("text, which is all that this server reads")),
    }
}

/// A call in the history.
pub(super) fn tool_call(id: &Field, name: &Field, given: &Field) -> Read<ToolCall> {
    let arguments = match given.value {
        Value::Object(fields) => fields.clone(),
        _ => ToolCall::parse_arguments(given.text_or_empty()?),
    };
    Ok(ToolCall { id: id.text_or_empty()?.into(), name: name.text()?.into(), arguments })
}

pub(super) fn tool_result(id: &Field, result: &Field) -> Read<Message> {
    Ok(Message { tool_call_id: id.text_or_empty()?.into(), ..Message::new("tool", content(result)?) })
}

pub(super) fn tool_name<'a>(field: &Field<'a>) -> Read<&'a str> {
    let is_plain = |character: char| character.is_alphanumeric() || "_-.:/".contains(character);
    let name = field.object().and_then(|_| field.get("name").text())?;
    if name.is_empty() || name.len() > MAX_NAME || !name.chars().all(is_plain) {
        return Err(field.get("name").wants(format_args!("up to {MAX_NAME} letters, digits and any of _-.:/")));
    }
    Ok(name)
}

/// From a `name`, a `description`, `strict`, and a schema under `schema_key`. The first three keep their order.
pub(super) fn tool(field: &Field, schema_key: &str) -> Read<Tool> {
    tool_name(field)?;
    field.get("description").text_or_empty()?;
    field.get(schema_key).optional(Field::object)?;
    let kept = field.object()?.iter().filter(|(_, value)| !value.is_null()).filter_map(|(key, value)| match &**key {
        "name" | "description" => Some((key.clone(), value.clone())),
        key => (key == schema_key).then(|| ("parameters".into(), value.clone())),
    });
    Ok(Tool { function: kept.collect(), strict: field.get("strict").flag(false)?, allowed: true })
}

/// `read` gives none for a tool that only the API's own servers have. It is skipped and logged.
pub(super) fn tools(body: &Field, shared: &Shared, read: impl Fn(&Field) -> Read<Vec<Tool>>) -> Read<Vec<Tool>> {
    let (field, mut tools, mut skipped) = (body.get("tools"), Vec::new(), Vec::new());
    for item in field.objects()? {
        match read(&item)? {
            none if none.is_empty() => skipped.push(item.get("type").text()?),
            some => tools.extend(some),
        }
        if tools.len() + skipped.len() > MAX_TOOLS {
            return Err(field.fails(format_args!("give at most {MAX_TOOLS}")));
        }
    }
    if !skipped.is_empty() {
        shared.log(format!("note: skipped tools of types that this server lacks: {:.200}", format!("{skipped:?}")));
    }
    Ok(tools)
}

/// Leaves allowed only the tools that these fields name.
pub(super) fn allow_only(conversation: &mut Conversation, names: &[Field]) -> Read<()> {
    for name in names {
        if !conversation.tools.iter().any(|tool| name.value == tool.name()) {
            return Err(name.wants("the name of one of the tools"));
        }
    }
    conversation.tools.iter_mut().for_each(|tool| tool.allowed = names.iter().any(|name| name.value == tool.name()));
    Ok(())
}

pub(super) fn require_call(conversation: &mut Conversation, choice: &Field) -> Read<()> {
    conversation.must_call = true;
    let possible = conversation.tools.iter().any(|tool| tool.allowed);
    if possible {
        Ok(())
    } else {
        Err(choice.fails("this requires a call, and there is no function to call; add tools"))
    }
}

/// OpenAI's `tool_choice` and `parallel_tool_calls`. Chat completions nest each object once more than responses.
pub(super) fn tool_choice(body: &Field, conversation: &mut Conversation) -> Read<()> {
    fn inner<'a>(field: &Field<'a>, key: &str) -> Field<'a> {
        Some(field.get(key)).filter(|it| !it.is_absent()).unwrap_or_else(|| field.clone())
    }
    let (choice, name) = (body.get("tool_choice"), |field| inner(field, "function").get("name"));
    conversation.one_call = !body.get("parallel_tool_calls").flag(true)?;
    let mode = match choice.value {
        Value::Null => "auto",
        Value::Object(_) if choice.get("type").one_of(&["function", "allowed_tools"])? == "function" => {
            allow_only(conversation, &[name(&choice)])?;
            conversation.one_call = true;
            "required"
        }
        Value::Object(_) => {
            let allowed = inner(&choice, "allowed_tools");
            let listed = allowed.get("tools").objects()?;
            let names =
                listed.iter().filter(|it| it.value["type"] == "function").map(|it| inner(it, "function").get("name"));
            allow_only(conversation, &names.collect::<Vec<_>>())?;
            allowed.get("mode").one_of(&["auto", "required"])?
        }
        _ => choice.one_of(&["none", "auto", "required"])?,
    };
    match mode {
        "none" => allow_only(conversation, &[]),
        "required" => require_call(conversation, &choice),
        _ => Ok(()),
    }
}

/// The schema that a format asks for, in any API's nesting.
pub(super) fn format(field: &Field) -> Read<Option<Value>> {
    let schema = |field: Field| field.optional(|it| Ok(Value::Object(it.object()?.clone())));
    let Some(kind) = field
        .optional(|it| it.object().and_then(|_| it.get("type").one_of(&["text", "json_object", "json_schema"])))?
    else {
        return Ok(None);
    };
    let nested = field.get("json_schema").section()?;
    let own = if nested.is_absent() { field.get("schema") } else { nested.get("schema") };
    match kind {
        "text" => Ok(None),
        "json_object" => Ok(schema(own)?.or(Some(json!({"type": "object"})))),
        _ => Ok(Some(Value::Object(own.object()?.clone()))),
    }
}

/// `response_format`, or llama.cpp's `json_schema`.
pub(super) fn response_format(body: &Field) -> Read<Option<Value>> {
    let plain = body.get("json_schema").optional(Field::object)?.map(|schema| Value::Object(schema.clone()));
    Ok(format(&body.get("response_format"))?.or(plain))
}

/// `chat_template_kwargs`, over what an `effort` sets.
pub(super) fn variables(body: &Field, effort: &Field) -> Read<Map<String, Value>> {
    let (field, mut variables) = (body.get("chat_template_kwargs").section()?, Map::new());
    const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
    if let Some(effort) = effort.optional(|it| it.one_of(&EFFORTS))? {
        // Open models know the middle three.
        let known = EFFORTS[EFFORTS.iter().position(|&it| it == effort).unwrap_or(0).clamp(2, 4)];
        variables
            .extend([("enable_thinking".into(), (effort != "none").into()), ("reasoning_effort".into(), known.into())]);
    }
    let own = ["messages", "tools", "bos_token", "eos_token"].map(|key| (key, "null"));
    refuse_unless(&field, &[&own[..], &[("add_generation_prompt", "true")]].concat())?;
    variables.extend(field.value.as_object().cloned().unwrap_or_default());
    Ok(variables)
}
