//! The one reader of messages, for every API and for `outcore run --messages`.

use outcore::{Message, ToolCall};
use serde_json::{Map, Value};

use super::parts::{self, Content};
use super::tools::{CUSTOM_INPUT, Tools};
use super::unread;
use crate::error::{ApiError, ApiResult};
use crate::field::Field;

/// Starts the result of a call that failed.
pub(super) const FAILED: &str = "Error: ";

/// A conversation's messages so far, and the settings that messages can change.
#[derive(Default)]
pub(super) struct History<'a> {
    pub messages: Vec<Message>,
    pub tools: Tools,
    /// The reasoning effort that a message has set, over the request's.
    pub effort: Option<Field<'a>>,
    /// The user's last message that has a part which is not text.
    unsupported: Option<UnsupportedPart>,
}

struct UnsupportedPart {
    index: usize,
    refusal: ApiError,
}

/// The messages of a file, and notes on what was left out of them.
pub struct SavedMessages {
    pub messages: Vec<Message>,
    pub notes: Vec<String>,
}

/// Reads a JSON list of messages as the server reads those of a request. An error names the field at fault.
pub fn read_messages(json: &Value) -> Result<SavedMessages, String> {
    let read = |list: Field| {
        let mut history = History::default();
        history.add_messages(&list)?;
        history.refuse_unsupported(false)?;
        if !history.tools.is_empty() {
            return Err(list.invalid("they add tools, which only the server offers"));
        } else if let Some(effort) = history.effort {
            return Err(effort.invalid("only the server takes an effort"));
        }
        Ok(SavedMessages { notes: unread::check(&list)?, messages: history.messages })
    };
    read(Field::root(json, "messages")).map_err(|failure| failure.message)
}

impl<'a> History<'a> {
    pub fn new(tools: Tools) -> Self {
        Self { tools, ..Self::default() }
    }

    /// Adds a list of at least one message.
    pub fn add_messages(&mut self, list: &Field<'a>) -> ApiResult<()> {
        let turns = list.objects()?;
        if turns.is_empty() {
            return Err(list.invalid("give at least one message"));
        }
        let last_of_user = turns.iter().rposition(|turn| turn.value["role"] == "user");
        for (index, turn) in turns.iter().enumerate() {
            let clear_at = turn.get("clear_at").optional(|it| it.one_of(&["never", "next_user_message"]))?;
            if clear_at == Some("next_user_message") && last_of_user > Some(index) {
                turn.use_all();
            } else {
                self.add_message(turn)?;
            }
        }
        Ok(())
    }

    /// Adds one message in OpenAI's or Anthropic's form. The results of tools in it become messages of their own.
    pub fn add_message(&mut self, field: &Field<'a>) -> ApiResult<()> {
        let role = role(&field.get("role"))?;
        let given = field.get("content");
        if role == "tool" {
            return self.add_result(&field.any(&["tool_call_id", "call_id"]), &field.get("name"), &given);
        }
        let effort = field.get("output_config").section()?.get("effort");
        let mut turn = PartialMessage::new(role, field.get("name").text_or_empty()?);
        match given.value {
            Value::Array(_) => given.list()?.try_for_each(|part| turn.add_part(&part, &mut self.tools))?,
            Value::Null if role != "assistant" && effort.is_absent() => {
                return Err(given.expected("a string or a list of parts"));
            }
            _ => turn.content.add(&given)?,
        }
        turn.add_attachments(field)?;
        if role == "assistant" {
            turn.add_reply_fields(field)?;
        }
        let only_sets = turn.content.parts == 0 && (turn.changes_tools || !effort.is_absent());
        if !effort.is_absent() {
            self.effort = Some(effort);
        }
        let PartialMessage { message, mut content, mut results, .. } = turn;
        // A tool's file may come beside its result, with no word of the user's.
        let has_text = given.value.as_array().is_some_and(|parts| parts.iter().any(|part| part["type"] == "text"));
        content.unsupported.take_if(|_| !results.is_empty() && !has_text);
        if role != "assistant" {
            let only_results = content.parts == 0 && !results.is_empty();
            self.messages.append(&mut results);
            if only_results || only_sets {
                return Ok(());
            }
        }
        self.push(message, content);
        self.messages.append(&mut results);
        Ok(())
    }

    /// Adds `message` with this `content`.
    pub fn push(&mut self, message: Message, content: Content) {
        // OpenAI's results take no images, so agents send those next, as the user's, under a line that says so.
        let relays_result = self.messages.last().is_some_and(|last| last.role == "tool")
            && content.text.lines().next().is_some_and(|line| line.contains("from tool result"));
        if let Some(refusal) = content.unsupported.filter(|_| message.role == "user" && !relays_result) {
            self.unsupported = Some(UnsupportedPart { index: self.messages.len(), refusal });
        }
        self.messages.push(Message { content: content.text, ..message });
    }

    pub fn add_result(&mut self, id: &Field, name: &Field, output: &Field) -> ApiResult<()> {
        self.messages.push(Message { name: name.text_or_empty()?.into(), ..result(id, output)? });
        Ok(())
    }

    /// Refuses an image, or the like, that the user is asking about now. An attachment that the conversation has moved
    /// on from keeps its placeholder line, since clients send it again with every later request.
    pub fn refuse_unsupported(&self, continues: bool) -> ApiResult<()> {
        let Some(UnsupportedPart { index, refusal }) = &self.unsupported else { return Ok(()) };
        let finished = &self.messages[..self.messages.len() - usize::from(continues)];
        let has_gone_on = finished.iter().skip(index + 1).any(|it| it.role == "user" || it.role == "assistant");
        if has_gone_on { Ok(()) } else { Err(refusal.clone()) }
    }
}

/// A message that is being read.
struct PartialMessage {
    message: Message,
    content: Content,
    results: Vec<Message>,
    changes_tools: bool,
}

impl PartialMessage {
    fn new(role: &str, name: &str) -> Self {
        let message = Message { name: name.into(), ..Message::new(role, "") };
        Self { message, content: Content::default(), results: Vec::new(), changes_tools: false }
    }

    fn add_part(&mut self, part: &Field, tools: &mut Tools) -> ApiResult<()> {
        let kind = part.get("type");
        match kind.text_or_empty()? {
            "thinking" | "reasoning" | "tool_use" if self.message.role != "assistant" => {
                return Err(kind.invalid("only the assistant's messages can have such a part"));
            }
            "thinking" | "reasoning" => self.message.reasoning += &parts::text(&part.agreed(&["thinking", "text"])?)?,
            "tool_use" => self.message.tool_calls.push(function_call(&part.get("id"), part, &part.get("input"))?),
            "tool_result" => {
                let mut result = result(&part.get("tool_use_id"), &part.get("content"))?;
                if part.get("is_error").flag(false)? || part.value["status"] == "failed" {
                    result.content.insert_str(0, FAILED);
                }
                self.results.push(result);
            }
            "tool_addition" | "tool_removal" => {
                tools.change(&part.get("tool"), kind.value == "tool_addition")?;
                self.changes_tools = true;
            }
            // What another provider's servers did. Their tools are skipped, and so is their part in a history.
            "fallback" | "mcp_tool_listing" | "redacted_thinking" => part.skip(),
            kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => part.skip(),
            _ => self.content.add_part(part)?,
        }
        Ok(())
    }

    /// OpenAI's spoken answers and Ollama's images lie beside the content.
    fn add_attachments(&mut self, field: &Field) -> ApiResult<()> {
        let audio = field.get("audio").section()?;
        let images = field.get("images");
        if !audio.is_absent() {
            self.content.add_unsupported(&audio, "audio", &audio);
        }
        if images.list()?.len() > 0 {
            self.content.add_unsupported(&images, "image", &images);
        }
        Ok(())
    }

    /// The fields that only the assistant's messages have.
    fn add_reply_fields(&mut self, field: &Field) -> ApiResult<()> {
        let refusal = field.get("refusal").text_or_empty()?;
        if !refusal.is_empty() {
            self.content.push(refusal);
        }
        // Clients repeat the reasoning under several names.
        let reasoning = &mut self.message.reasoning;
        for key in ["reasoning_content", "reasoning", "reasoning_text", "thinking"] {
            let text = &parts::text(&field.get(key))?;
            if !reasoning.contains(text) {
                reasoning.extend([if reasoning.is_empty() { "" } else { "\n" }, text]);
            }
        }
        for call in field.get("tool_calls").objects()? {
            self.message.tool_calls.push(chat_call(&call)?);
        }
        let legacy = field.get("function_call").section()?;
        if !legacy.is_absent() {
            self.message.tool_calls.push(function_call(&legacy.get("id"), &legacy, &legacy.get("arguments"))?);
        }
        Ok(())
    }
}

fn role(field: &Field) -> ApiResult<&'static str> {
    let known = field.value.as_str().and_then(Message::known_role);
    known.ok_or_else(|| field.expected("system, developer, user, assistant or tool"))
}

/// The `output` of the call with this `id`.
pub(super) fn result(id: &Field, output: &Field) -> ApiResult<Message> {
    // Some clients send what a function returned as it is.
    let is_data = |value: &Value| value.is_object() && value["type"].is_null() && value["text"].is_null();
    let content = match output.value {
        Value::Object(_) => output.use_all().to_string(),
        Value::Array(items) if items.iter().any(is_data) => output.use_all().to_string(),
        _ => parts::text(output)?,
    };
    Ok(Message { tool_call_id: id.text_or_empty()?.into(), ..Message::new("tool", content) })
}

fn chat_call(call: &Field) -> ApiResult<ToolCall> {
    let id = call.get("id");
    if call.get("type").optional(|it| it.one_of(&["function", "custom"]))? == Some("custom") {
        return custom_call(&id, &call.nested_or_self("custom"));
    }
    let function = call.nested_or_self("function");
    function_call(&id, &function, &function.get("arguments"))
}

/// A call of the function whose `name` is in `call`.
pub(super) fn function_call(id: &Field, call: &Field, arguments: &Field) -> ApiResult<ToolCall> {
    let name = call.get("name").text()?;
    let arguments = match arguments.value {
        Value::Object(fields) => fields.clone(),
        _ => ToolCall::parse_arguments(arguments.text_or_empty()?),
    };
    Ok(ToolCall { id: id.text_or_empty()?.into(), name: name.into(), arguments })
}

/// A call of a custom tool, as the function that the model knows it as.
pub(super) fn custom_call(id: &Field, call: &Field) -> ApiResult<ToolCall> {
    let name = call.get("name").text()?;
    let arguments = Map::from_iter([(CUSTOM_INPUT.into(), call.get("input").text_or_empty()?.into())]);
    Ok(ToolCall { id: id.text_or_empty()?.into(), name: name.into(), arguments })
}
