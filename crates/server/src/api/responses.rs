//! OpenAI's `/v1/responses`, with nothing stored: each request carries its whole conversation.

use std::collections::HashMap;

use outcore::{Conversation, Message, Tool};
use serde_json::{Value, json};

use super::reading::{self, MAX_LOGPROBS, Names, refuse_unless};
use super::{Api, Frames, logprobs, merged};
use crate::Shared;
use crate::answer::{Answer, Block, Change, Kind, Reason};
use crate::error::Failure;
use crate::field::{Field, Read};
use crate::order::{Order, Source};

const NAMES: Names =
    Names { prompt: "input", schema: "text.format", max_tokens: "max_output_tokens", stop: "stop", hottest: 2.0 };
const ITEMS: [&str; 4] = ["message", "reasoning", "function_call", "function_call_output"];
const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];

pub(crate) struct Responses {
    /// The request's settings, which a response repeats.
    echo: Value,
    /// For each tool in a namespace, by the name that the model knows: the fields that name it in a call.
    nested: HashMap<String, Value>,
}

fn nested_name(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}.{name}") }
}

/// A function, or those of a namespace.
fn functions(tool: &Field) -> Read<Vec<Tool>> {
    match tool.get("type").text()? {
        "function" => Ok(vec![reading::tool(tool, "parameters")?]),
        "namespace" => {
            let namespace = reading::tool_name(tool)?;
            let nest = |field: &Field| {
                let mut tool = reading::tool(field, "parameters")?;
                tool.function["name"] = nested_name(namespace, tool.name()).into();
                Ok(tool)
            };
            tool.get("tools").objects()?.iter().filter(|it| it.value["type"] == "function").map(nest).collect()
        }
        _ => Ok(Vec::new()),
    }
}

fn nested(tools: &Field) -> Read<HashMap<String, Value>> {
    let mut nested = HashMap::new();
    for group in tools.list()?.filter(|it| it.value["type"] == "namespace") {
        let namespace = group.get("name").text()?;
        for name in group.get("tools").list()?.filter_map(|it| it.value["name"].as_str()) {
            nested.insert(nested_name(namespace, name), json!({"namespace": namespace, "name": name}));
        }
    }
    Ok(nested)
}

/// The items of one of the model's turns become one message: its reasoning, its text and then its calls.
fn add_item(item: &Field, messages: &mut Vec<Message>) -> Read<()> {
    let kind = match item.get("type").optional(Field::text)?.unwrap_or("message") {
        "custom_tool_call" => "function_call",
        "custom_tool_call_output" => "function_call_output",
        // What another provider's own tools did. Such tools are skipped, and so are their items.
        kind if !kind.starts_with("function") && (kind.ends_with("_call") || kind.ends_with("_call_output")) => {
            return Ok(());
        }
        _ => item.get("type").optional(|it| it.one_of(&ITEMS))?.unwrap_or("message"),
    };
    let role = match kind {
        "message" => item.get("role").one_of(&["system", "developer", "user", "assistant"])?,
        "function_call_output" => {
            messages.push(reading::tool_result(&item.get("call_id"), &item.get("output"))?);
            return Ok(());
        }
        _ => "assistant",
    };
    let goes_on = |last: &Message| match kind {
        "function_call" => true,
        _ => last.content.is_empty() || !last.tool_calls.is_empty(),
    };
    if !messages.last().is_some_and(|last| role == "assistant" && last.role == role && goes_on(last)) {
        messages.push(Message::new(role, ""));
    }
    let message = messages.last_mut().expect("there is one now");
    match kind {
        "message" => message.content += &reading::content(&item.get("content"))?,
        "reasoning" => {
            let whole = reading::content(&item.get("content"))?;
            message.reasoning += &if whole.is_empty() { reading::content(&item.get("summary"))? } else { whole };
        }
        _ => {
            let mut call =
                reading::tool_call(&item.get("call_id"), &item.get("name"), &item.any(&["arguments", "input"]))?;
            call.name = nested_name(item.get("namespace").text_or_empty()?, &call.name);
            message.tool_calls.push(call);
        }
    }
    Ok(())
}

fn messages(body: &Field) -> Read<Vec<Message>> {
    let (input, instructions) = (body.get("input"), body.get("instructions").optional(Field::text)?);
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    match input.value {
        Value::String(text) => messages.push(Message::new("user", text)),
        Value::Array(items) if !items.is_empty() => {
            input.objects()?.iter().try_for_each(|it| add_item(it, &mut messages))?
        }
        _ => return Err(input.wants("a string, or a list with at least one item")),
    }
    Ok(messages)
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn own_logprobs(answer: &Answer, block: &Block) -> Value {
    logprobs(answer, &answer.replies[0].logprobs[block.logprobs.clone()])
}

fn part(answer: &Answer, block: &Block) -> Value {
    match block.kind {
        Kind::Reasoning => json!({"type": "reasoning_text", "text": block.text}),
        _ => {
            let logprobs = own_logprobs(answer, block);
            json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs})
        }
    }
}

impl Responses {
    fn item(&self, answer: &Answer, block: &Block, closed: bool) -> Value {
        let reply = &answer.replies[0];
        let cut = reply.last().id == block.id && reply.reason().is_some_and(Reason::is_cut_short);
        let status = if !closed {
            "in_progress"
        } else if cut {
            "incomplete"
        } else {
            "completed"
        };
        let content = Vec::from_iter(closed.then(|| part(answer, block)));
        let fields = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(name) => {
                let id = format!("call_{}", block.id);
                let call = json!({"type": "function_call", "call_id": id, "name": name, "arguments": block.text});
                merged(call, self.nested.get(name).cloned().into())
            }
        };
        merged(json!({"id": item_id(block), "status": status}), fields)
    }
}

fn event(out: &mut Frames, name: &str, fields: Value) {
    out.named(&format!("response.{name}"), merged(fields, json!({"sequence_number": out.count})));
}

impl Api for Responses {
    fn read(body: &Field, shared: &Shared) -> Read<(Self, Order)> {
        if let Some(field) = Some(body.any(&STORED)).filter(|field| !field.is_absent()) {
            return Err(field.fails("this server stores nothing; send the whole conversation as input"));
        }
        let (text, reasoning) = (body.get("text").section()?, body.get("reasoning").section()?);
        refuse_unless(body, &[("background", "false")])?;
        refuse_unless(&text, &[("verbosity", "\"medium\"")])?;
        let mut conversation = Conversation {
            messages: messages(body)?,
            tools: reading::tools(body, shared, functions)?,
            schema: reading::format(&text.get("format"))?.or(reading::response_format(body)?),
            variables: reading::variables(body, &reasoning.get("effort"))?,
            ..Conversation::default()
        };
        reading::tool_choice(body, &mut conversation)?;
        let best = body.get("top_logprobs").count(0, MAX_LOGPROBS)?.unwrap_or(0);
        let listed = body.get("include").list()?.any(|it| it.value == "message.output_text.logprobs");
        let order = reading::order(body, shared, &NAMES, Source::Chat(conversation))?;

        let is_read = |tool: &&Value| tool["type"] == "function" || tool["type"] == "namespace";
        let mut echo = json!({"parallel_tool_calls": true, "tool_choice": "auto", "store": false});
        echo["tools"] = body.get("tools").list()?.map(|it| it.value).filter(is_read).cloned().collect();
        let repeated =
            "instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text tool_choice top_p";
        for key in repeated.split(' ').filter(|&key| !body.value[key].is_null()) {
            echo[key] = body.value[key].clone();
        }
        Ok((
            Self { echo, nested: nested(&body.get("tools"))? },
            Order { logprobs: (listed || best > 0).then_some(best), ..order },
        ))
    }

    fn whole(&self, answer: &Answer) -> Value {
        let (reply, usage) = (&answer.replies[0], answer.usage());
        let (status, details) = match reply.reason() {
            None => ("in_progress", None),
            Some(reason) if reason.is_cut_short() => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let usage = answer.is_finished().then(|| {
            json!({
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + usage.tokens,
            })
        });
        let response = json!({
            "id": format!("resp_{}", answer.id), "object": "response", "created_at": answer.created,
            "model": answer.model, "status": status, "incomplete_details": details, "error": null, "usage": usage,
            "output": reply.blocks.iter().map(|block| self.item(answer, block, true)).collect::<Value>(),
        });
        merged(response, self.echo.clone())
    }

    fn start(&self, answer: &Answer, out: &mut Frames) {
        ["created", "in_progress"]
            .into_iter()
            .for_each(|name| event(out, name, json!({"response": self.whole(answer)})));
    }

    fn change(&self, answer: &Answer, _: usize, change: Change, out: &mut Frames) {
        let reply = &answer.replies[0];
        let Some((index, block)) = reply.blocks.iter().enumerate().next_back() else { return };
        let (stream, key, has_part) = match block.kind {
            Kind::Reasoning => ("reasoning_text", "text", true),
            Kind::Text => ("output_text", "text", true),
            Kind::Call(_) => ("function_call_arguments", "arguments", false),
        };
        let whole = |closed| json!({"output_index": index, "item": self.item(answer, block, closed)});
        let within = |fields| {
            let place = merged(json!({"item_id": item_id(block), "output_index": index}), fields);
            merged(place, has_part.then(|| json!({"content_index": 0})).into())
        };
        let of_text =
            |logprobs: &dyn Fn() -> Value| (block.kind == Kind::Text).then(|| json!({"logprobs": logprobs()})).into();
        match change {
            Change::Opened => {
                event(out, "output_item.added", whole(false));
                if has_part {
                    event(out, "content_part.added", within(json!({"part": part(answer, block)})));
                }
            }
            Change::Grew(text) => {
                let fields = merged(json!({"delta": text}), of_text(&|| logprobs(answer, reply.new_logprobs())));
                event(out, &format!("{stream}.delta"), within(fields));
            }
            Change::Closed => {
                let fields = merged(json!({key: block.text}), of_text(&|| own_logprobs(answer, block)));
                event(out, &format!("{stream}.done"), within(fields));
                if has_part {
                    event(out, "content_part.done", within(json!({"part": part(answer, block)})));
                }
                event(out, "output_item.done", whole(true));
            }
            Change::Finished => {}
        }
    }

    fn end(&self, answer: &Answer, out: &mut Frames) {
        let cut = answer.replies[0].reason().is_some_and(Reason::is_cut_short);
        event(out, if cut { "incomplete" } else { "completed" }, json!({"response": self.whole(answer)}));
    }

    fn fail(&self, answer: &Answer, failure: &Failure, out: &mut Frames) {
        let code = if failure.status.is_server_error() { "server_error" } else { "invalid_prompt" };
        let failed = json!({"status": "failed", "error": {"code": code, "message": failure.message}});
        event(out, "failed", json!({"response": merged(self.whole(answer), failed)}));
    }
}
