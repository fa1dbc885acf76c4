//! What a template's source tells of its model's replies, and the parts of a prompt that depend on that.

use std::borrow::Cow;

use serde_json::Value;

use super::instructions::Instructions;
use super::notation::{ID_LENGTH, IdForm, Marks, Notation, Reasoning, UNMARKED};
use super::notations::{HERMES, NOTATIONS, REASONINGS, THINK_ON_LINES};
use crate::python_json::dumps;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ChatFormat {
    pub notation: &'static Notation,
    pub reasoning: Option<Reasoning>,
    /// Whether the template has a place for calls and results. If not, they are put into the messages' text.
    pub has_tools: bool,
    /// Whether the template tells the model of its tools. If not, a system message does.
    pub lists_tools: bool,
}

/// Where a prompt leaves its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplyStart {
    /// The reply may start with reasoning.
    Free,
    Reasoning,
    Answer,
}

/// The start of a reply that a conversation gives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AssistantPrefill<'a> {
    pub reasoning: &'a str,
    pub content: &'a str,
}

impl Default for ChatFormat {
    fn default() -> Self {
        Self::of("")
    }
}

impl ChatFormat {
    /// Detects the format from the marks in a template's source.
    pub fn of(source: &str) -> Self {
        let source = source.replace("\\n", "\n");
        let own = NOTATIONS.into_iter().find(|notation| notation.signs.iter().all(|sign| source.contains(sign)));
        let notation = own.unwrap_or(&HERMES);
        let is_shown = |Reasoning { marks, answer }: &Reasoning| {
            [marks.open, marks.close].iter().any(|mark| source.contains(mark.trim()))
                && source.contains(answer.open)
                && (answer.open.is_empty() || notation.calls_are_text)
        };
        let mut after_closes = source.split(THINK_ON_LINES.close).skip(1).peekable();
        let is_on_lines = after_closes.peek().is_some() && after_closes.all(|after| !after.starts_with('\n'));
        let think = notation.think.or(is_on_lines.then_some(THINK_ON_LINES));
        let think = think.map(|marks| Reasoning { marks, answer: UNMARKED });
        let may_omit_tools = notation.calls_are_text || notation.instructions != Instructions::Generic;
        Self {
            notation,
            reasoning: notation.reasoning.or(think).or(REASONINGS.into_iter().find(is_shown)),
            has_tools: own.is_some(),
            lists_tools: own.is_some() && (!may_omit_tools || source.contains("tools")),
        }
    }

    /// Whether a reply is a series of messages with headers, as in gpt-oss's format.
    pub fn has_headers(self) -> bool {
        !self.notation.header_marks.is_empty()
    }

    /// Takes a rendered `prompt` on to where the model starts to write. `thinks` is false if reasoning is turned off.
    pub fn open_reply(self, prompt: &mut String, thinks: bool, prefill: Option<AssistantPrefill>) -> ReplyStart {
        let Some(Reasoning { marks, answer }) = self.reasoning else {
            *prompt += prefill.map_or("", |prefill| prefill.content);
            return ReplyStart::Answer;
        };
        let ends_with = |mark: &str| prompt.trim_end().ends_with(mark.trim());
        let reply_start = if ends_with(marks.open) {
            ReplyStart::Reasoning
        } else if ends_with(marks.close) && !self.has_headers() {
            ReplyStart::Answer
        } else {
            ReplyStart::Free
        };
        let Some(AssistantPrefill { reasoning, content }) = prefill else {
            // Some templates open the reasoning whatever they are told.
            if reply_start == ReplyStart::Reasoning && !thinks {
                *prompt += marks.close;
                return ReplyStart::Answer;
            }
            return reply_start;
        };
        if reply_start == ReplyStart::Reasoning || reply_start == ReplyStart::Free && !reasoning.is_empty() {
            prompt.extend([if reply_start == ReplyStart::Free { marks.open } else { "" }, reasoning]);
            if content.is_empty() && !reasoning.is_empty() {
                return ReplyStart::Reasoning;
            }
            *prompt += marks.close;
        }
        prompt.extend([if self.has_headers() { answer.open } else { "" }, content]);
        ReplyStart::Answer
    }

    /// The marks that enclose reasoning which has come back in an answer's text, where they are control tokens.
    pub fn reasoning_controls(self) -> Option<Marks> {
        let Reasoning { marks, answer } = self.notation.reasoning?;
        let open = &marks.open[..=marks.open.rfind('>')?];
        Some(Marks { open, close: if self.has_headers() { answer.open } else { marks.close } })
    }

    /// Names with their arguments, as the model would write them. This is for notations whose arguments are JSON.
    pub fn write_calls<'a>(self, calls: impl IntoIterator<Item = (&'a str, &'a Value)>) -> String {
        let Notation { section, call, function, name_end, separator, .. } = self.notation;
        let write = |(name, arguments)| {
            [
                call.open,
                function.open,
                &self.written_name(name),
                name_end,
                &dumps(arguments),
                function.close,
                call.close,
            ]
            .concat()
        };
        let written: Vec<String> = calls.into_iter().map(write).collect();
        [section.open, &written.join(separator.unwrap_or("\n")), section.close].concat()
    }

    pub fn written_name(self, name: &str) -> String {
        if self.notation.is_json_object() { super::escaped(name) } else { name.into() }
    }

    /// A template's `variables`, with each message's calls at the end of its text if the template cannot write them.
    /// This comes last before rendering, so that the marks count as the template's and may be control tokens.
    pub fn with_calls_as_text(self, variables: &Value) -> Cow<'_, Value> {
        let mut variables = Cow::Borrowed(variables);
        if !self.notation.calls_are_text {
            return variables;
        }
        for message in variables.to_mut()["messages"].as_array_mut().into_iter().flatten() {
            let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
            if let Some(calls) = calls.as_ref().and_then(Value::as_array) {
                let functions = calls.iter().map(|call| &call["function"]);
                let written =
                    self.write_calls(functions.map(|it| (it["name"].as_str().unwrap_or_default(), &it["arguments"])));
                message["content"] = format!("{}{written}", message["content"].as_str().unwrap_or_default()).into();
            }
        }
        variables
    }

    /// A call's id in a form that the template accepts. It depends on `id` alone, so a prompt keeps its prefix.
    pub fn call_id(self, id: &str) -> String {
        let is_valid = id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !self.notation.has_id(IdForm::Random) || is_valid {
            return id.into();
        }
        // FNV-1a, which is the same in every build.
        let hash =
            id.bytes().fold(0xcbf29ce484222325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100000001b3));
        let digits = std::iter::successors(Some(hash), |rest| Some(rest / 36)).take(ID_LENGTH);
        digits.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect()
    }
}
