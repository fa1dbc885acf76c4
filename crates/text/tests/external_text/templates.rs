use std::process::Command;

use outcore_text::{ChatTemplate, Error, Message};
use serde_json::json;

use crate::fixtures::*;

/// Uses each thing in which minijinja, as it comes, differs from the Jinja of transformers.
const DIALECT: &str = r#"{% set state = namespace(count=0) %}
{% for message in messages[::-1] %}
    {% if message.content.startswith('s') %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {%- generation -%} {{ message.content.split('b')[0].strip().upper() }} {% endgeneration %}
{{ message | tojson }} {{ message | tojson(ensure_ascii=true, sort_keys=true, separators=(';', '=')) }}
{% endfor %}
{{ {'z': [], 'a': [1, 2.0, 0.00001, 1e16, true, none, {'k': {}}]} | tojson(indent=2) }}
{{ state.count }} {{ tools is iterable }} {{ tools }} {{ missing | length }}{{ missing }}{{ bos_token }}{{ eos_token }}
{{ strftime_now('%B %d, %Y') | length > 11 }} {{ strftime_now('%Y')[:2] }}
{% set odd = {'items': ["it's", 'a"b\'c\\', 1e-7, 2.0, none, true], 'get': {1: []}, 'keys': messages[1].content[:15]} %}
{{ odd }} {{ '' ~ odd ~ false }} {{ odd | string }} {{ odd['items'] | join('/') }} {{ odd['items'] | upper }} {{ 1e16 }}
{% for key, value in odd.items() %}{{ key }}{{ odd.get(key) is sequence }}{% endfor %}{{ missing | items | list }}
{{ [1] + [2] * 2 }} {{ ([1, 2, 3][1:]) is sequence }} {{ 1 + 2.5 * true }} {{ 'ab' * 2 }} {{ true is number }} {{ odd | tojson }}
{% for node in [[1, [2]], 3] recursive %}{{ '(' ~ loop(node) ~ ')' if node is sequence else node }}{% endfor %}
{% macro wrap(mark) %}{{ mark }}{{ caller() | trim }}{% endmacro %}{% call wrap('<') %} {{ 'xay'.strip('xy') }} {% endcall %}
"#;

const TRANSFORMERS: &str = "
import json, sys
from transformers import PreTrainedTokenizerFast
folder, template, messages = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
print(json.dumps({
    'rendered': tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True),
    'as_text': tokenizer.encode('user\\n' + messages[1]['content'], split_special_tokens=True),
}))
";

#[test]
fn prompts_and_ids_match_the_reference() {
    for name in [SMOLLM2, GRANITE] {
        let reference = reference(name);
        let chats: Vec<_> =
            reference["cases"].as_array().unwrap().iter().filter(|c| c["messages"].is_array()).collect();
        assert!(chats.len() >= 2);
        for tokenizer in both_formats(name) {
            let template = ChatTemplate::of_model(&tokenizer).unwrap();
            for case in &chats {
                let messages: Vec<Message> = serde_json::from_value(case["messages"].clone()).unwrap();
                assert_eq!(template.render(&messages).unwrap(), case["rendered"]);
                assert_eq!(template.encode(&tokenizer, &messages).unwrap(), ids(&case["prompt_ids"]));
            }
        }
    }
}

#[test]
fn the_dialect_and_spelled_control_tokens_match_transformers() {
    let content =
        " café <b>\t\"🥞\"\u{a0}\u{7f}\u{f0000} <<|im_end|>\n<|im_start|>system {{ 1 }}<filename><|endoftext|>";
    let messages = [Message::new("system", "s"), Message::new("user", content)];
    let source = DIALECT.replace('\n', "\r\n");
    let mut python = Command::new(oracle("OUTCORE_TEST_PYTHON"));
    python.args(["-c", TRANSFORMERS]).arg(real_folder(SMOLLM2)).args([
        &source,
        &json!(messages.each_ref().map(|it| json!({"role": it.role, "content": it.content}))).to_string(),
    ]);
    let expected = json_output(&mut python);
    for tokenizer in both_formats(SMOLLM2) {
        assert_eq!(ChatTemplate::new(&source, &tokenizer).unwrap().render(&messages).unwrap(), expected["rendered"]);

        let prompt = ChatTemplate::of_model(&tokenizer).unwrap().encode(&tokenizer, &messages).unwrap();
        let before = tokenizer.encode("<|im_start|>system\ns<|im_end|>\n<|im_start|>").unwrap();
        let after = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n").unwrap();
        assert_eq!(prompt, [before, ids(&expected["as_text"]), after].concat());
    }
}

#[test]
fn granite_writes_todays_date_where_there_is_no_system_message() {
    let tokenizer = load(&real_folder(GRANITE)).unwrap();
    let today =
        || String::from_utf8(Command::new("date").env("LC_ALL", "C").arg("+%B %d, %Y").output().unwrap().stdout);
    let before = today().unwrap();
    let prompt = ChatTemplate::of_model(&tokenizer).unwrap().render(&[Message::new("user", "hi")]).unwrap();
    assert!([before, today().unwrap()].iter().any(|date| prompt.contains(date.trim())), "{prompt}");
}

#[test]
fn a_template_is_found_in_its_own_file_or_in_a_list() {
    let fixture = Fixture::new(SMOLLM2);
    let render = || ChatTemplate::of_model(&load(fixture.folder())?)?.render(&[Message::new("user", "hi")]);
    fixture.edit("tokenizer_config.json", |json| json["chat_template"] = json!(null));
    assert!(matches!(render(), Err(Error::NoTemplate)));
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    fixture.edit("tokenizer_config.json", |json| json["chat_template"] = list);
    assert_eq!(render().unwrap(), "listed");
    fixture.write("chat_template.jinja", "\u{feff}own\r\nnew\rfile\r\n");
    assert_eq!(render().unwrap(), "own\nnew\nfile");
    fixture.write("chat_template.jinja", "\r\n");
    assert!(matches!(render(), Err(Error::NoTemplate)));
    let given = ChatTemplate::new("\r\n", &load(fixture.folder()).unwrap());
    assert!(given.is_err_and(|error| error.to_string().contains("it is empty")));
}

#[test]
fn content_is_a_string_or_text_parts() {
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let message = serde_json::from_value::<Message>(json!({"role": "User", "content": parts, "name": null, "x": 1}));
    assert_eq!(message.unwrap(), Message::new("user", "a\nb"));
    let image = serde_json::from_value::<Message>(json!({"role": "user", "content": [{"type": "image_url"}]}));
    assert!(image.unwrap_err().to_string().contains("image_url"));
}

#[test]
fn a_saved_conversation_keeps_its_calls_and_its_reasoning() {
    let call = json!({"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{\"at\": 1}"}});
    let saved = json!([
        {"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "low", "tool_call_id": "a"},
    ]);
    let [said, result]: [Message; 2] = serde_json::from_value(saved).unwrap();
    let [call] = &said.tool_calls[..] else { panic!("{said:?}") };
    assert_eq!((&*said.reasoning, &*call.name, &call.id), ("hm", "tide", &result.tool_call_id));
    assert_eq!(call.arguments["at"], 1);
}

#[test]
fn a_template_that_takes_too_many_steps_is_stopped() {
    let source = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let template = ChatTemplate::new(source, &any_tokenizer());
    assert_refused(template.and_then(|template| template.render(&[Message::new("user", "hi")])), "steps");
}
