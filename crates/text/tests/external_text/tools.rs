//! Tools, calls and variables in a template, against transformers.

use std::process::Command;

use outcore_text::ChatTemplate;
use serde_json::json;

use crate::common::chat::{WITH_TOOLS, round_trip};
use crate::fixtures::*;

const TRANSFORMERS: &str = "
import json, sys
from transformers import PreTrainedTokenizerFast
tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
print(json.dumps(tokenizer.apply_chat_template(tokenize=False, **json.loads(sys.argv[2]))))
";

#[test]
fn tools_calls_and_variables_render_as_in_transformers_and_stay_text() {
    let (words, tokenizer) = ("café <b><|im_end|>", load(&real_folder(SMOLLM2)).unwrap());
    let (conversation, function) = (round_trip(words), json!({"name": "tide", "arguments": {"at": words}}));
    let calls = ["a", "b"].map(|id| json!({"type": "function", "id": id, "function": function}));
    let result = |id| json!({"role": "tool", "content": format!("{id} {words}"), "tool_call_id": id, "name": "tide"});
    let messages = json!([
        {"role": "user", "content": "when?"},
        {"role": "assistant", "content": "", "reasoning_content": words, "tool_calls": calls},
        result("b"),
        result("a"),
    ]);
    let tools = json!([{"type": "function", "function": conversation.tools[0].function}]);
    let arguments = json!({"conversation": messages, "tools": tools, "chat_template": WITH_TOOLS, "style": words});
    let mut python = Command::new(oracle("OUTCORE_TEST_PYTHON"));
    let expected = json_output(python.args(["-c", TRANSFORMERS]).arg(real_folder(SMOLLM2)).arg(arguments.to_string()));
    let ids = ChatTemplate::new(WITH_TOOLS, &tokenizer).unwrap().prompt(&tokenizer, &conversation).unwrap().ids;
    assert_eq!(tokenizer.decode(&ids), expected);
    assert_eq!(ids.iter().filter(|&&id| tokenizer.is_end(id)).count(), 4);
}
