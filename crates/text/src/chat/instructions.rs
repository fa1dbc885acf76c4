//! The system message that tells a model of its tools, where its template does not.

use serde_json::{Value, json};

use super::{ChatFormat, Tool};
use crate::python_json::dumps;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Instructions {
    Generic,
    /// The words that DeepSeek V3.1 was trained on.
    DeepSeek,
}

const DEEPSEEK_HOW_TO_CALL: &str = "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n\
    <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>\
    {{additional_tool_calls}}<｜tool▁calls▁end｜>\n\nWhere:\n\n\
    - `tool_call_name` must be an exact match to one of the available tools\n\
    - `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n\
    - For multiple tool calls, chain them directly without separators or spaces\n";

impl ChatFormat {
    /// The first part of the message.
    pub(super) fn list_tools(self, tools: &[Tool]) -> String {
        let head = match self.notation.instructions {
            Instructions::Generic => "You can call these functions:\n",
            Instructions::DeepSeek => "## Tools\nYou have access to the following tools:\n",
        };
        let entry = |tool: &Tool| match self.notation.instructions {
            Instructions::Generic => dumps(&Value::Object(tool.function.clone())) + "\n",
            Instructions::DeepSeek => {
                let description = tool.function.get("description").and_then(Value::as_str).unwrap_or_default();
                let parameters = tool.function.get("parameters").map_or_else(|| "{}".into(), dumps);
                format!("\n### {}\nDescription: {description}\n\nParameters: {parameters}\n", tool.name())
            }
        };
        format!("{head}{}\n", tools.iter().map(entry).collect::<String>())
    }

    /// The rest of the message. It has nothing from the conversation, so its marks may be control tokens.
    pub(super) fn how_to_call(self) -> String {
        match self.notation.instructions {
            Instructions::Generic => {
                let example = self.write_calls([("the function's name", &json!({"a parameter": "its value"}))]);
                format!("If you need one, answer only with a call in this form, and wait for its result:\n{example}")
            }
            Instructions::DeepSeek => DEEPSEEK_HOW_TO_CALL.into(),
        }
    }
}
