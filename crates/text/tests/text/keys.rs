//! Real vocabularies as Ollama writes them, and the keys of a tokenizer's files that are not applied.

use std::fs;

use outcore_formats::Value;
use outcore_text::{ChatTemplate, Conversation, Message, Tool};
use serde_json::json;

use crate::fixtures::*;

#[test]
fn a_key_that_would_change_the_ids_is_refused_by_name() {
    let fixture = Fixture::tiny();
    let with = |name: &str, value: Value| {
        load(&fixture.gguf(|settings| drop(settings.insert(format!("tokenizer.ggml.{name}"), value))))
    };
    for (name, value) in [
        ("normalizer.lowercase", true.into()),
        ("remove_extra_whitespaces", true.into()),
        ("metaspace.prepend_scheme", "first".into()),
        ("something_new", 3.into()),
    ] {
        assert!(with(name, value).err().unwrap().to_string().contains(name));
    }
    with("normalizer.lowercase", false.into()).unwrap();
    let composing = with("normalizer.nfc", true.into()).unwrap();
    assert_eq!(composing.encode("e\u{301}").unwrap(), composing.encode("é").unwrap());

    fixture.edit("tokenizer_config.json", |config| config["do_lower_case"] = json!(true));
    assert!(load(fixture.folder()).err().unwrap().to_string().contains("do_lower_case"));
}

#[test]
fn a_vocabulary_in_another_form_is_not_called_damaged() {
    let fixture = Fixture::tiny();
    let unnamed = load(&fixture.gguf(|settings| drop(settings.remove("tokenizer.ggml.pre"))));
    fs::remove_file(fixture.folder().join("tokenizer.json")).unwrap();
    fixture.write("tekken.json", "{}");
    for (refused, cause) in [(unnamed, "tokenizer.ggml.pre"), (load(fixture.folder()), "tekken.json")] {
        let message = refused.err().unwrap().to_string();
        assert!(message.contains(cause) && !message.contains("damaged") && !message.contains("again"), "{message}");
    }
}

#[test]
fn the_template_named_tool_use_serves_conversations_with_tools() {
    let fixture = Fixture::tiny();
    let named = json!([
        {"name": "default", "template": "plain {{ messages[-1].content }}"},
        {"name": "tool_use", "template": "with {% for tool in tools %}{{ tool.function.name }}{% endfor %} <tool_call>"},
    ]);
    fixture.edit("tokenizer_config.json", |config| config["chat_template"] = named);
    for tokenizer in [load(fixture.folder()).unwrap(), load(&fixture.gguf(|_| ())).unwrap()] {
        let text = |tools| {
            let conversation = Conversation { messages: vec![Message::new("user", "hi")], tools, ..Default::default() };
            let template = ChatTemplate::of_model(&tokenizer).unwrap();
            tokenizer.decode(&template.prompt(&tokenizer, &conversation).unwrap().ids)
        };
        assert_eq!(text(vec![]), "plain hi");
        let function = json!({"name": "tide"}).as_object().unwrap().clone();
        assert_eq!(text(vec![Tool { function, strict: false, allowed: true }]), "with tide <tool_call>");
    }
}
