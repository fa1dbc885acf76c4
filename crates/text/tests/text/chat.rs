//! Conversations with tools, and with roles that a template has no place for.

use outcore_text::{ChatTemplate, Conversation, Message, Tokenizer};

use crate::common::chat::round_trip;
use crate::fixtures::*;

/// Wants one system message at most, and then turns that alternate.
const STRICT: &str = "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}\
    {% for message in turns %}{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}\
    {{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}\
    {% for message in messages %}[{{ message.role }}: {{ message.content }}]{% endfor %}";

fn text(source: &str, tokenizer: &Tokenizer, conversation: &Conversation) -> String {
    tokenizer.decode(&ChatTemplate::new(source, tokenizer).unwrap().prompt(tokenizer, conversation).unwrap().ids)
}

#[test]
fn roles_that_a_template_forbids_keep_their_text_and_the_prefix() {
    let tokenizer = any_tokenizer();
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
    let tokenizer = any_tokenizer();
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
    let tokenizer = any_tokenizer();
    let messages = [("system", "1"), ("assistant", "2"), ("user", "3")].map(|(role, text)| Message::new(role, text));
    let render =
        |source, from: usize| ChatTemplate::new(source, &tokenizer).unwrap().render(&messages[from..]).unwrap();
    assert_eq!(render(STRICT, 0), "[system: 1][user: ][assistant: 2][user: 3]");
    assert_eq!(render(STRICT, 1), "[user: ][assistant: 2][user: 3]");
    assert_eq!(render("{{ messages | map(attribute='content') | join('/') }}", 0), "1/2/3");
}

#[test]
fn a_speakers_name_reaches_the_template_or_the_turn_that_it_joins() {
    let tokenizer = any_tokenizer();
    let messages = ["Ann", "Bo"].map(|name| Message { name: name.into(), ..Message::new("user", "hi") });
    let render = |source: &str| ChatTemplate::new(source, &tokenizer).unwrap().render(&messages).unwrap();
    assert_eq!(render("{% for it in messages %}[{{ it.name }} {{ it.content }}]{% endfor %}"), "[Ann hi][Bo hi]");
    assert_eq!(render(&STRICT.replace("{{ message.role }}", "{{ message.name }}")), "[Ann: hi\n\nBo: hi]");
}
