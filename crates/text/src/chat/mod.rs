//! Tools and reasoning: how each family is told of them, held to them, and understood.
//!
//! A [`crate::ChatTemplate`] turns a [`Conversation`] into a [`Prompt`], whose [`ReplyParser`] then turns the reply's
//! text into [`Piece`]s. What differs between families is in [`notations`].

mod argument_rules;
mod call_prefix;
mod chat_format;
mod elements;
pub(crate) mod history;
mod instructions;
mod json;
mod lark;
mod loosen;
mod markdown;
mod notation;
mod notations;
mod output;
mod parser;
pub(crate) mod rules;
mod scanner;
mod signature;
mod tentative;
mod tool_set;
mod validation;

use serde_json::{Map, Value};

pub(crate) use self::chat_format::{AssistantPrefill, ChatFormat, ReplyStart};
pub use self::output::Piece;
pub use self::parser::ReplyParser;
use crate::{Grammar, Message};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// The function's `name`, `description` and `parameters`, as the template gets them.
    pub function: Map<String, Value>,
    /// Whether a call's arguments must follow the parameters even where the call is the model's own choice.
    pub strict: bool,
    /// A tool that is not allowed stays in the prompt, and cannot be called.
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
    /// The reply ends after its first call.
    pub one_call: bool,
    /// A reply that is not a call must be JSON under this schema.
    pub schema: Option<Value>,
    /// Variables for the template, such as `enable_thinking` and `reasoning_effort`.
    pub variables: Map<String, Value>,
    /// The last message is the start of the reply.
    pub continues: bool,
}

impl Conversation {
    /// Whether the conversation limits its reply, which then has a grammar.
    pub fn needs_grammar(&self) -> bool {
        self.must_call || self.schema.is_some() || self.tools.iter().any(|tool| tool.strict || !tool.allowed)
    }

    /// Whether that grammar holds a call of `tool` to its parameters.
    pub(crate) fn enforces(&self, tool: &Tool) -> bool {
        tool.allowed && (self.must_call || tool.strict)
    }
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

/// The inside of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
