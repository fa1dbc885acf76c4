//! Puts a conversation's messages into a shape that its template accepts, and loses no text on the way.
//!
//! Each step changes only what the template's [`TemplateCaps`] rules out. As far as it can, it looks only at the
//! messages before the one that it changes, so that a longer conversation keeps its prefix.

mod caps;
mod splices;

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Value, json};

pub(crate) use self::caps::TemplateCaps;
use self::caps::TextBesideCall;
pub(crate) use self::splices::Splices;
use super::notation::{IdForm, Marks, Notation};
use super::{ChatFormat, Tool};
use crate::jinja::is_quoted;
use crate::{Message, ToolCall};

const RESULT_MARKS: Marks = Marks { open: "<tool_response>\n", close: "\n</tool_response>" };

/// The `tools` that a template gets.
pub(crate) fn tools(tools: &[Tool]) -> Vec<Value> {
    tools.iter().map(|tool| json!({"type": "function", "function": tool.function})).collect()
}

/// Writes each list of types as a choice, and the type `null` as a constant. Hermes's templates call themselves without
/// end on either. Tells whether there was any.
pub(crate) fn make_types_plain(schemas: &mut Value) -> bool {
    let mut changed = false;
    if let Some(schema) = schemas.as_object_mut() {
        let plain = match schema.get("type") {
            Some(Value::Array(types)) => Some(("anyOf", types.iter().map(|kind| json!({"type": kind})).collect())),
            Some(kind) if kind == "null" => Some(("const", Value::Null)),
            _ => None,
        };
        if let Some((keyword, value)) = plain {
            schema.shift_remove("type");
            schema.entry(keyword).or_insert(value);
            changed = true;
        }
        schema.values_mut().for_each(|part| changed |= make_types_plain(part));
    }
    schemas.as_array_mut().into_iter().flatten().for_each(|part| changed |= make_types_plain(part));
    changed
}

/// Normalizes conversations for one template.
pub(crate) struct HistoryNormalizer<'a> {
    pub source: &'a str,
    pub chat_format: ChatFormat,
    pub caps: TemplateCaps,
}

impl HistoryNormalizer<'_> {
    /// The `messages` that the template gets, and what is to be put into its prompt afterwards.
    pub fn normalize(&self, given: &[Message], offered: &[Tool]) -> (Vec<Value>, Splices) {
        let mut messages: Vec<Message> = given.iter().map(|message| self.cleaned(message)).collect();
        if !self.chat_format.lists_tools && !offered.is_empty() {
            let system_count = messages.iter().take_while(|message| message.role == "system").count();
            let instructions = self.chat_format.list_tools(offered) + &Splices::how_to_call();
            messages.insert(system_count, Message::new("system", instructions));
        }
        let mut messages = self.with_results_after_calls(messages);
        number_calls(&mut messages, self.chat_format.notation);
        if self.takes_calls() && !self.caps.parallel_calls {
            messages = one_call_each(messages);
        }
        let mut messages = self.in_known_roles(messages);
        self.give_a_user_turn(&mut messages);
        let splices = self.place_text_beside_calls(&mut messages);
        (messages.into_iter().map(|message| self.entry(message)).collect(), splices)
    }

    fn takes_calls(&self) -> bool {
        self.chat_format.has_tools && self.caps.calls
    }

    fn takes_results(&self) -> bool {
        self.chat_format.has_tools && self.caps.results
    }

    /// An answer may come back as it was generated. gpt-oss's template would refuse its reasoning, and Gemma 4's could
    /// not drop it once its control tokens were text.
    fn cleaned(&self, message: &Message) -> Message {
        let mut message = message.clone();
        if let (Some(Marks { open, close }), "assistant") = (self.chat_format.reasoning_controls(), &*message.role) {
            message.content = message.content.split(close).filter_map(|part| part.split(open).next()).collect();
            message.reasoning = message.reasoning.replace(open, " ").replace(close, " ");
        }
        if message.role == "developer" {
            message.role = "system".into();
        }
        message
    }

    /// Gives each result the id and the name of its call. A message between them waits, where the template needs that.
    /// Results in a row take the order of their calls, unless the template tells them apart by their ids.
    fn with_results_after_calls(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut ordered = Vec::new();
        let mut waiting = Vec::new();
        let mut calls = OpenCalls::default();
        let shows_ids = self.takes_results() && self.caps.ids;
        // The results since the last other message, each with the index of its call if that decides its order.
        let mut results: Vec<(Option<usize>, Message)> = Vec::new();
        for mut message in messages {
            let can_interrupt = self.caps.stray_results && (message.role != "system" || self.caps.late_system);
            if message.role == "assistant" {
                ordered.extend(in_order_of_calls(&mut results));
                ordered.append(&mut waiting);
                calls = OpenCalls::of(&mut message.tool_calls);
                ordered.push(message);
            } else if message.role == "tool" {
                results.push((calls.answer(&mut message).filter(|_| !shows_ids), message));
            } else if !waiting.is_empty() || (!calls.unanswered.is_empty() && !can_interrupt) {
                waiting.push(message);
            } else {
                ordered.extend(in_order_of_calls(&mut results));
                ordered.push(message);
            }
            if calls.unanswered.is_empty() {
                ordered.extend(in_order_of_calls(&mut results));
                ordered.append(&mut waiting);
            }
        }
        ordered.extend(in_order_of_calls(&mut results));
        ordered.append(&mut waiting);
        ordered
    }

    /// Turns what the template has no role for into text, joins turns that it cannot have in a row, and adds empty
    /// turns where it needs them.
    fn in_known_roles(&self, messages: Vec<Message>) -> Vec<Message> {
        let caps = self.caps;
        let mut kept: Vec<Message> = Vec::new();
        let has_only_calls =
            messages.iter().all(|it| matches!(&*it.role, "system" | "tool") || !it.tool_calls.is_empty());
        let mut has_turn = false;
        let mut follows_result = false;
        for mut message in messages {
            let is_opening = message.role == "system" && !has_turn;
            let is_result = message.role == "tool";
            let follows_call = kept.last().is_some_and(|last| last.role == "tool" || !last.tool_calls.is_empty());
            let joins_result = self.change_role(&mut message, is_opening, kept.last());
            let joins = match &*message.role {
                "tool" => joins_result,
                _ if is_opening || (is_result && follows_result) => true,
                "user" => !caps.repeated_user,
                "assistant" => !caps.repeated_assistant,
                _ => false,
            };
            let can_be_first = match &*message.role {
                "assistant" if message.tool_calls.is_empty() => caps.answer_first,
                "assistant" | "tool" => caps.call_first || (has_only_calls && caps.no_user),
                _ => true,
            };
            if !can_be_first && kept.iter().take(2).all(|earlier| earlier.role == "system") {
                kept.push(Message::new("user", ""));
            } else if message.role == "user" && follows_call && !caps.user_after_call {
                kept.push(Message::new("assistant", ""));
            }
            match kept.last_mut().filter(|last| joins && last.role == message.role && last.tool_calls.is_empty()) {
                Some(last) => join(last, message),
                None => kept.push(message),
            }
            has_turn |= !is_opening;
            follows_result = is_result;
        }
        kept
    }

    /// Gives the message a role that the template takes after `last`. Tells whether it is to join the result before it.
    fn change_role(&self, message: &mut Message, is_opening: bool, last: Option<&Message>) -> bool {
        let caps = self.caps;
        let follows_result = last.is_some_and(|last| last.role == "tool");
        let follows_call = follows_result || last.is_some_and(|last| !last.tool_calls.is_empty());
        if message.role != "assistant" || !self.takes_calls() {
            self.spell_out_calls(message);
        }
        let takes_system = if is_opening { caps.system } else { caps.late_system };
        match &*message.role {
            "user" => return false,
            "assistant" if !caps.drops_assistant => return false,
            "system" if takes_system => return false,
            // A user's turn after a result would end the model's own, and its template would drop its reasoning.
            "system" if follows_result => {
                message.role = "tool".into();
                return true;
            }
            "system" => {}
            "tool" if self.takes_results() && (follows_call || caps.stray_results) => return false,
            "tool" => message.content = [RESULT_MARKS.open, &message.content, RESULT_MARKS.close].concat(),
            role if role != "assistant" && (caps.any_role || is_quoted(self.source, role)) => return false,
            role => message.content = format!("{role}: {}", message.content),
        }
        if message.role == "tool" {
            message.name.clear();
        }
        message.role = "user".into();
        false
    }

    fn spell_out_calls(&self, message: &mut Message) {
        let chat_format =
            if self.chat_format.notation.is_json_object() { self.chat_format } else { ChatFormat::default() };
        for ToolCall { name, arguments, .. } in std::mem::take(&mut message.tool_calls) {
            let call = chat_format.write_calls([(&*name, &Value::Object(arguments))]);
            message.content.extend([if message.content.is_empty() { "" } else { "\n" }, &call]);
        }
    }

    /// Adds or fills a user's turn, for the templates that need a turn of the user's, or that write the system message
    /// into one.
    fn give_a_user_turn(&self, messages: &mut Vec<Message>) {
        let has_system = messages.first().is_some_and(|first| first.role == "system");
        let is_query =
            |it: &Message| it.role == "user" && !it.content.trim_start().starts_with(RESULT_MARKS.open.trim());
        let needs_query = self.caps.repeated_user || !messages.iter().any(|it| it.role == "user");
        if !self.caps.no_user && needs_query && !messages.iter().any(is_query) {
            messages.insert(usize::from(has_system), Message::new("user", ""));
        }
        let last_user = messages.iter().rposition(|message| message.role == "user");
        let earlier_user = last_user.filter(|&at| at + 1 < messages.len());
        if let Some(at) = earlier_user.filter(|_| has_system && !self.caps.system_before_any_turn) {
            messages[at].content = format!("{}\n\n{}", messages[0].content, messages[at].content);
            messages.remove(0);
        }
    }

    fn place_text_beside_calls(&self, messages: &mut [Message]) -> Splices {
        let mut splices = Splices::default();
        let open_turn = messages.iter().rposition(|message| message.role == "user").unwrap_or(0);
        for (at, message) in messages.iter_mut().enumerate() {
            let Some(call) = message.tool_calls.first_mut().filter(|_| !message.content.is_empty()) else { continue };
            let is_misplaced = match self.caps.text_beside_call {
                TextBesideCall::Kept => false,
                TextBesideCall::AfterResults => at >= open_turn,
                TextBesideCall::Dropped => true,
            };
            // gpt-oss's template takes text or reasoning beside a call, and writes either as reasoning.
            if self.chat_format.has_headers() && self.chat_format.notation.recipient.is_none() {
                add_paragraph(&mut message.reasoning, &std::mem::take(&mut message.content));
            } else if is_misplaced {
                call.name = splices.before_call(std::mem::take(&mut message.content), &call.name);
            }
        }
        splices
    }

    /// Templates ask whether a key is there, so those without a value are left out.
    fn entry(&self, message: Message) -> Value {
        let Message { role, mut content, name, reasoning, tool_calls, tool_call_id } = message;
        if role == "assistant" && content.is_empty() && tool_calls.is_empty() && !self.caps.empty_answer {
            content = Splices::nothing();
        }
        let mut entry = json!({"role": role});
        entry["content"] = content.into();
        if !reasoning.is_empty() {
            entry["reasoning_content"] = reasoning.into();
            // transformers gives it both names.
            if self.source.contains(".thinking") || is_quoted(self.source, "thinking") {
                entry["thinking"] = entry["reasoning_content"].clone();
            }
        }
        if !tool_calls.is_empty() {
            let call = |ToolCall { id, name, arguments }| {
                let mut call =
                    json!({"type": "function", "id": self.chat_format.call_id(&id), "function": {"name": name}});
                call["function"]["arguments"] = arguments.into();
                call
            };
            entry["tool_calls"] = tool_calls.into_iter().map(call).collect();
        }
        if role == "tool" {
            entry["tool_call_id"] = self.chat_format.call_id(&tool_call_id).into();
        }
        if !name.is_empty() {
            entry["name"] = name.into();
        }
        entry
    }
}

/// The calls of the assistant's last turn, while their results come.
#[derive(Default)]
struct OpenCalls {
    /// The id and the name of each call.
    calls: Vec<ToolCall>,
    /// For each id as it was given, the indices of the calls that have it and no result yet.
    unanswered: HashMap<String, VecDeque<usize>>,
}

impl OpenCalls {
    /// Makes the ids differ, since templates find a result's call by its id.
    fn of(calls: &mut [ToolCall]) -> Self {
        let mut open = Self::default();
        for (at, call) in calls.iter_mut().enumerate() {
            let indices = open.unanswered.entry(call.id.clone()).or_default();
            if !indices.is_empty() {
                call.id += &format!("_{at}");
            }
            indices.push_back(at);
            open.calls.push(ToolCall { id: call.id.clone(), name: call.name.clone(), arguments: Default::default() });
        }
        open
    }

    /// Returns the index of the result's call, if it has one.
    fn answer(&mut self, result: &mut Message) -> Option<usize> {
        let indices = self.unanswered.get_mut(&result.tool_call_id);
        let own = indices.and_then(VecDeque::pop_front);
        if self.unanswered.get(&result.tool_call_id).is_some_and(VecDeque::is_empty) {
            self.unanswered.remove(&result.tool_call_id);
        }
        match (own, &self.calls[..]) {
            (Some(at), calls) => {
                result.tool_call_id.clone_from(&calls[at].id);
                result.name.clone_from(&calls[at].name);
            }
            (None, [only]) if result.name.is_empty() => result.name.clone_from(&only.name),
            _ => {}
        }
        own
    }
}

/// Kimi's templates write a call's id in place of its name, and the model goes on in the form that it sees.
fn number_calls(messages: &mut [Message], notation: &Notation) {
    let Some(id) = notation.id.filter(|id| id.form == IdForm::Counter) else { return };
    let mut numbered = HashMap::new();
    let mut count = 0;
    for message in messages {
        for call in &mut message.tool_calls {
            let own = format!("{}{}{}{count}", notation.function.open, call.name, id.marks.open);
            numbered.insert(std::mem::replace(&mut call.id, own.clone()), own);
            count += 1;
        }
        if let Some(own) = numbered.get(&message.tool_call_id) {
            message.tool_call_id.clone_from(own);
        }
    }
}

/// Takes the `results`. If a result has no call, their order is all that tells whose it is, so it stays.
fn in_order_of_calls(results: &mut Vec<(Option<usize>, Message)>) -> impl Iterator<Item = Message> {
    if results.iter().all(|(call, _)| call.is_some()) {
        results.sort_by_key(|(call, _)| *call);
    }
    results.drain(..).map(|(_, result)| result)
}

fn add_paragraph(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n\n" }, more]);
}

fn join(last: &mut Message, mut next: Message) {
    if !next.name.is_empty() && next.name != last.name {
        next.content.insert_str(0, &format!("{}: ", next.name));
    }
    add_paragraph(&mut last.content, &next.content);
    add_paragraph(&mut last.reasoning, &next.reasoning);
    last.tool_calls = next.tool_calls;
}

/// gpt-oss's template writes only a message's first call, and gives each result to the last call before it. Llama 3's
/// refuses a second call.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let mut rest = messages.into_iter().peekable();
    let mut apart = Vec::new();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            apart.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.tool_calls);
        let ids: HashSet<String> = calls.iter().map(|call| call.id.clone()).collect();
        let mut results = HashMap::<String, Vec<Message>>::new();
        let mut unmatched = Vec::new();
        while let Some(result) = rest.next_if(|next| next.role == "tool") {
            let is_matched = ids.contains(&result.tool_call_id);
            if is_matched { results.entry(result.tool_call_id.clone()).or_default() } else { &mut unmatched }
                .push(result);
        }
        for call in calls {
            let own = results.remove(&call.id).unwrap_or_default();
            let later = Message { name: message.name.clone(), ..Message::new(&message.role, "") };
            apart.push(Message { tool_calls: vec![call], ..std::mem::replace(&mut message, later) });
            apart.extend(own);
        }
        apart.extend(unmatched);
    }
    apart
}
