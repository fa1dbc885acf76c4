//! Conversations with tools, and with roles that a template has no place for.

use std::process::Command;

use outcore_text::{ChatTemplate, Conversation, Message, Tokenizer, Tool, ToolCall};
use serde_json::{Value, json};

use crate::fixtures::*;

/// Writes all that it is given.
const WITH_TOOLS: &str = "{# <tool_call> #}{{ tools | tojson }}{{ style }}\
    {% for message in messages %}<|im_start|>\
    {% for key in ['role', 'content', 'reasoning_content', 'tool_calls', 'tool_call_id', 'name'] if key in message %}\
    {{ message[key] | tojson }}{% endfor %}<|im_end|>{% endfor %}";
/// Wants one system message at most, and then turns that alternate.
const STRICT: &str = "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}\
    {% for message in turns %}{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}\
    {{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}\
    {% for message in messages %}[{{ message.role }}: {{ message.content }}]{% endfor %}";

const TRANSFORMERS: &str = "
import json, sys
from transformers import PreTrainedTokenizerFast
tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
print(json.dumps(tokenizer.apply_chat_template(tokenize=False, **json.loads(sys.argv[2]))))
";

fn object(value: Value) -> serde_json::Map<String, Value> {
    value.as_object().unwrap().clone()
}

fn round_trip(text: &str) -> Conversation {
    let function = object(json!({"name": "tide", "description": text, "parameters": {"z": 1.0, text: []}}));
    let call = |id: &str| ToolCall { id: id.into(), name: "tide".into(), arguments: object(json!({"at": text})) };
    let result = |id: &str| Message { tool_call_id: id.into(), ..Message::new("tool", format!("{id} {text}")) };
    let calls =
        Message { reasoning: text.into(), tool_calls: vec![call("a"), call("b")], ..Message::new("assistant", "") };
    Conversation {
        messages: vec![Message::new("user", "when?"), calls, result("b"), result("a")],
        tools: vec![Tool { function, strict: false, allowed: true }],
        variables: object(json!({"style": text})),
        ..Conversation::default()
    }
}

fn text(source: &str, tokenizer: &Tokenizer, conversation: &Conversation) -> String {
    tokenizer.decode(&ChatTemplate::new(source, tokenizer).unwrap().prompt(tokenizer, conversation).unwrap().ids)
}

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

#[test]
fn roles_that_a_template_forbids_keep_their_text_and_the_prefix() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let roles = ["system", "developer", "user", "assistant", "system", "user", "developer"];
    let messages: Vec<Message> = (1..).zip(roles).map(|(index, role)| Message::new(role, format!("{index}"))).collect();
    let render =
        |source: &str, count| ChatTemplate::new(source, &tokenizer).unwrap().render(&messages[..count]).unwrap();
    assert_eq!(render(STRICT, 4), "[system: 1\n\n2][user: 3][assistant: 4]");
    assert_eq!(render(STRICT, 7), render(STRICT, 4) + "[user: 5\n\n6\n\n7]");
    let dropping = "{% for message in messages if message.role != 'system' %}[{{ message.content }}]{% endfor %}";
    assert_eq!(render(dropping, 7), "[1\n\n2][3][4][5][6][7]");
    let willing = "{{ messages | map(attribute='role') | join(' ') }}{{ messages | map(attribute='content') | join }}";
    assert!(render(willing, 7).starts_with("system user assistant system user system1"));
}

#[test]
fn a_template_without_tools_gets_them_as_text() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let found = text(ChatTemplate::of_model(&tokenizer).unwrap().source(), &tokenizer, &round_trip("é"));
    let call = "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"at\": \"é\"}}\n</tool_call>";
    let results = "<tool_response>\na é\n</tool_response>\n\n<tool_response>\nb é\n</tool_response>";
    let (system, rest) = found.split_once("<|im_end|>\n<|im_start|>user\nwhen?<|im_end|>\n").unwrap();
    assert!(system.contains(r#"{"name": "tide", "description": "é", "parameters": {"z": 1.0, "é": []}}"#), "{system}");
    let turns = format!("assistant\n{call}\n{call}<|im_end|>\n<|im_start|>user\n{results}<|im_end|>\n");
    assert_eq!(rest, format!("<|im_start|>{turns}<|im_start|>assistant\n"));
}

#[test]
fn harmony_gets_each_call_beside_its_result_and_a_started_reply_in_the_final_channel() {
    let tokenizer = load(Fixture::family("gpt-oss").folder()).unwrap();
    let source = "{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}{% for message in messages %}\
        [{{ message.thinking }}{{ message.tool_calls[0].id if message.tool_calls }}{{ message.content }}]{% endfor %}";
    let mut conversation = Conversation { continues: true, ..round_trip("é") };
    conversation.messages.push(Message::new("assistant", "At"));
    assert_eq!(text(source, &tokenizer, &conversation), "[when?][éa][a é][b][b é]<|channel|>final<|message|>At");
}

#[test]
fn a_greeting_follows_an_empty_turn_only_where_the_template_needs_one() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let messages = [("system", "1"), ("assistant", "2"), ("user", "3")].map(|(role, text)| Message::new(role, text));
    let render =
        |source, from: usize| ChatTemplate::new(source, &tokenizer).unwrap().render(&messages[from..]).unwrap();
    assert_eq!(render(STRICT, 0), "[system: 1][user: ][assistant: 2][user: 3]");
    assert_eq!(render(STRICT, 1), "[user: ][assistant: 2][user: 3]");
    assert_eq!(render("{{ messages | map(attribute='content') | join('/') }}", 0), "1/2/3");
}

#[test]
fn a_speakers_name_reaches_the_template_or_the_turn_that_it_joins() {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    let messages = ["Ann", "Bo"].map(|name| Message { name: name.into(), ..Message::new("user", "hi") });
    let render = |source: &str| ChatTemplate::new(source, &tokenizer).unwrap().render(&messages).unwrap();
    assert_eq!(render("{% for it in messages %}[{{ it.name }} {{ it.content }}]{% endfor %}"), "[Ann hi][Bo hi]");
    assert_eq!(render(&STRICT.replace("{{ message.role }}", "{{ message.name }}")), "[Ann: hi\n\nBo: hi]");
}
