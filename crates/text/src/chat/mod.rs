//! Tools and reasoning: how each family is told of them, held to them, and understood.
//!
//! A [`crate::ChatTemplate`] turns a [`Conversation`] into a [`Prompt`], whose [`ReplyParser`] then turns the reply's
//! text into [`Piece`]s. What differs between families is in [`Dialect`].

mod arguments;
pub(crate) mod history;
mod parser;
pub(crate) mod rules;
mod scanner;

use serde_json::{Map, Value};

pub use self::parser::{Piece, ReplyParser};
use crate::{Grammar, Message};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// Its `name`, `description` and `parameters`, as the template gets them.
    pub function: Map<String, Value>,
    /// Whether its arguments must follow its parameters even where the call is the model's own choice.
    pub strict: bool,
    /// One that is not allowed stays in the prompt, and cannot be called.
    pub allowed: bool,
}

impl Tool {
    pub fn name(&self) -> &str {
        self.function.get("name").and_then(Value::as_str).unwrap_or_default()
    }

    fn parameters(&self) -> &Value {
        self.function.get("parameters").unwrap_or(&Value::Null)
    }
}

/// All that decides a chat's prompt, and the form of its reply.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// The reply must call one of the allowed tools.
    pub must_call: bool,
    /// It ends after its first call.
    pub one_call: bool,
    /// A reply that is not a call must be JSON under this schema.
    pub schema: Option<Value>,
    /// For the template, such as `enable_thinking` and `reasoning_effort`.
    pub variables: Map<String, Value>,
    /// The last message is the start of the reply.
    pub continues: bool,
}

/// What to ask an engine for, and how to read its answer.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub ids: Vec<u32>,
    pub grammar: Option<Grammar>,
    pub parser: ReplyParser,
}

impl Prompt {
    /// Ids to continue, whose answer is all text.
    pub fn raw(ids: Vec<u32>, grammar: Option<Grammar>) -> Self {
        Self { ids, grammar, parser: ReplyParser::default() }
    }
}

/// How a model writes calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Calls {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
    #[default]
    Json,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, from Qwen3-Coder on.
    Xml,
    /// `<|tool_call>call:f{a:1}<tool_call|>`
    Gemma,
    /// gpt-oss's `<|channel|>commentary to=functions.f<|message|>{"a": 1}`
    Harmony,
}

const GEMMA_QUOTE: &str = "<|\"|>";
pub(crate) const HARMONY_FINAL: &str = "<|channel|>final<|message|>";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Dialect {
    pub calls: Calls,
    /// Whether the template writes tools and calls in that form. If not, they are put into the messages' text.
    pub has_tools: bool,
    /// What opens reasoning, and what leads on to the answer.
    pub reasoning: Option<[&'static str; 2]>,
}

/// Where a prompt leaves its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    /// It may start with reasoning.
    Free,
    Reasoning,
    Answer,
}

impl Dialect {
    /// By the marks that a template's source has.
    pub fn of(source: &str) -> Self {
        let families = [
            (Calls::Harmony, ["<|channel|>analysis<|message|>", HARMONY_FINAL]),
            (Calls::Gemma, ["<|channel>", "<channel|>"]),
        ];
        if let Some((calls, marks)) = families.into_iter().find(|(_, marks)| marks.iter().all(|it| source.contains(it)))
        {
            return Self { calls, has_tools: true, reasoning: Some(marks) };
        }
        let has_tools = source.contains("<tool_call>") && source.contains("tools");
        Self {
            calls: if has_tools && source.contains("<function=") { Calls::Xml } else { Calls::Json },
            has_tools,
            reasoning: source.contains("think>").then_some(["<think>", "</think>"]),
        }
    }

    /// What a call starts and ends with.
    fn call_marks(self) -> [&'static str; 2] {
        match self.calls {
            Calls::Json | Calls::Xml => ["<tool_call>", "</tool_call>"],
            Calls::Gemma => ["<|tool_call>", "<tool_call|>"],
            Calls::Harmony => ["<|start|>", "<|end|>"],
        }
    }

    pub fn opening(self, prompt: &str) -> Opening {
        match self.reasoning {
            Some([open, _]) if prompt.trim_end().ends_with(open) => Opening::Reasoning,
            Some([_, close]) if !prompt.trim_end().ends_with(close) => Opening::Free,
            _ => Opening::Answer,
        }
    }
}
