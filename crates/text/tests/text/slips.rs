//! What models write in place of their notation, and what they meant by it.

use outcore_text::{ChatTemplate, Conversation, Message, Tool};
use serde_json::{Value, json};

use crate::common::notations::*;
use crate::common::reading::Reply;

/// Each reply is a call of `tide` with these arguments, and no more.
fn assert_calls(family: &Family, arguments: Value, replies: &[&str]) {
    let model = family.model();
    for reply in replies {
        let found = model.read(&conversation(), reply);
        assert_eq!((&*found.text, found.calls()), ("", json!([["tide", arguments]])), "{reply}");
    }
}

fn assert_texts(family: &Family, replies: &[&str]) {
    let model = family.model();
    for reply in replies {
        let found = model.read(&conversation(), reply);
        assert_eq!((&*found.text, found.calls()), (*reply, json!([])));
    }
}

#[test]
fn qwen_coder_may_leave_out_any_one_mark() {
    let model = QWEN_CODER.model();
    let arguments = json!({"port": "Le\nHavre", "days": 2});
    let call = QWEN_CODER.call("tide", &arguments);
    for mark in ["<tool_call>\n", "</parameter>\n", "</function>\n", "</tool_call>"] {
        for (at, _) in call.match_indices(mark) {
            let damaged = format!("{}{}", &call[..at], &call[at + mark.len()..]);
            for (reply, count) in [(format!("So.\n{damaged}"), 1), (format!("So.{damaged}\n{damaged}"), 2)] {
                let found = model.read(&conversation(), &reply);
                assert_eq!(
                    (&*found.text, found.calls()),
                    ("So.", json!(vec![json!(["tide", arguments]); count])),
                    "{reply}"
                );
            }
        }
    }
    let replies = [
        "<function=tide><parameter=port>a<parameter=days>2",
        "<function=tide>\n<parameter=port>\na\n</parameter>\n</parameter>\n<parameter=days>\n2\n</parameter>",
        "<tool_call>\n  <function=tide>\n    <parameter=port>a</parameter>\n    <parameter=days>\n2\n    </parameter>",
        "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"a\", \"days\": 2}}\n</tool_call>",
        "<tool_call><tool_call><function=\"tide\"><parameter=\"port\">a</parameter><parameter=days>2</tool_call>",
    ];
    assert_calls(&QWEN_CODER, json!({"port": "a", "days": 2}), &replies);
    let snippet = json!({"port": "<parameter>a</parameter>"});
    assert_calls(&QWEN_CODER, snippet.clone(), &[&QWEN_CODER.call("tide", &snippet)]);
    let mentions = [
        "Write <function=tide> to call it.",
        "<function=other>\n</function>",
        "Like so:\n```\n<function=tide>\n</function>\n```",
        "`<function=tide></function>`",
    ];
    assert_texts(&QWEN_CODER, &mentions);
}

/// Offers `write`, whose `path` and `content` are strings.
fn writing(required: &[&str], strict: bool) -> Conversation {
    let properties = json!({"path": {"type": "string"}, "content": {"type": "string"}});
    offering(vec![Tool { strict, ..tool("write", json!({"properties": properties, "required": required})) }])
}

#[test]
fn a_strict_tools_string_ends_though_its_closing_mark_has_slipped() {
    let model = QWEN_CODER.model();
    let end = "</function>\n</tool_call>";
    let content = "<parameter=content>\nx\n</parameter>\n";
    let both = json!({"path": "a", "content": "x"});
    let call = |written: &str| format!("<tool_call>\n<function=write>\n<parameter=path>\n{written}{end}");
    for (required, written, meant) in [
        ("path", "a</parameter>\n".into(), json!({"path": "a"})),
        ("path", "a\n".into(), json!({"path": "a"})),
        ("path", String::new(), json!({"path": ""})),
        (
            "path",
            "a</parameter>\n<b>\n</function>\nc\n</parameter>\n".into(),
            json!({"path": "a</parameter>\n<b>\n</function>\nc"}),
        ),
        ("path", "a</parameter>\n<parameter=content>\nx</parameter>\n".into(), both.clone()),
        // The grammar writes what the schema still needs, and no key that it lacks.
        ("content", format!("a</parameter>\n</function>\n{content}"), both.clone()),
        ("content", format!("a\n{end}\n{content}"), both.clone()),
        ("path", "a\n</parameter>\n<parameter=content>\nx</parameter>\n<parameter=>\n".into(), both.clone()),
    ] {
        let conversation = writing(&[required], true);
        for count in [1, 2] {
            let reply = vec![call(&written); count].join("\n");
            assert!(model.allows(&conversation, &reply), "{reply}");
            let found = model.read(&conversation, &reply);
            assert_eq!((&*found.text, found.calls()), ("", json!(vec![json!(["write", meant]); count])), "{reply}");
        }
    }
    for written in ["a</parameter>\n", "a\n"] {
        assert!(!model.allows(&writing(&["content"], true), &call(written)), "{written}");
    }
    assert!(!model.allows(&writing(&[], true), &call("a</parameter>\n<parameter=mode>\nw\n</parameter>\n")));
}

#[test]
fn a_value_ends_at_its_last_closing_mark() {
    let model = QWEN_CODER.model();
    let quoted = "+</parameter>\n+<parameter=content>\n  </parameter>\n  <parameter=content>";
    let long = format!("a</parameter>{}", " b".repeat(40));
    for (written, meant) in [
        ("if x:\n    </parameter>\n</function>".into(), json!({"path": "if x:\n    "})),
        ("a\n</parameter>\n</invoke>".into(), json!({"path": "a"})),
        ("a\n</parameter>\n\\n<parameter=content>\nx\n</parameter>".into(), json!({"path": "a", "content": "x"})),
        ("a </parameter>,\n<parameter=content>\nx\n</parameter>".into(), json!({"path": "a ", "content": "x"})),
        (format!("{quoted}\n</parameter>\n</function>"), json!({"path": quoted})),
        (format!("{long}\n</function>"), json!({"path": long})),
    ] {
        let reply = format!("<tool_call>\n<function=write>\n<parameter=path>\n{written}\n</tool_call>");
        let found = model.read(&writing(&[], false), &reply);
        assert_eq!((&*found.text, found.calls()), ("", json!([["write", meant]])), "{written}");
    }
}

#[test]
fn a_call_without_its_opening_mark_counts_outside_code() {
    let model = QWEN_CODER.model();
    let calls = |text: &str| model.read(&conversation(), &format!("{text}<function=tide>\n</function>")).calls();
    for text in [
        "Let me read `a.py`",
        "``a ` b``",
        "A lone ` here.\n",
        "1. ```sh\n   ls\n   ```\n",
        "Run:\n```sh\nls```\n",
        "Run: ```sh\nls\n```",
        "```ls -l``` failed.\n",
        "Put ``` around it.\n",
    ] {
        assert_eq!(calls(text), json!([["tide", {}]]), "{text}");
    }
    for text in ["Write `x ", "- ```xml\n  ", "````\n```\n", "```\nfence = '```'\n", "`a` and `"] {
        assert_eq!(calls(text), json!([]), "{text}");
    }
}

#[test]
fn arguments_that_are_closed_too_early_go_on() {
    let model = HERMES.model();
    for object in [
        r#"{"name": "write", "arguments": {"path": "a"}, "content": "x"}"#,
        r#"{"name": "write", "arguments": {}, "path": "a", "content": "x"}}"#,
        r#"{"arguments": {"path": "a"}, "content": "x", "name": "write"}"#,
        r#"{"name": "write", "arguments": {"path": "a", "content": "x"}, "other": 1}"#,
    ] {
        let found = model.read(&writing(&[], false), &format!("<tool_call>\n{object}\n</tool_call>"));
        assert_eq!((&*found.text, found.calls()), ("", json!([["write", {"path": "a", "content": "x"}]])), "{object}");
    }
    let long_key = json!({"a": "b", "c".repeat(2000): "d"});
    assert_calls(&HERMES, long_key.clone(), &[&HERMES.call("tide", &long_key)]);
}

#[test]
fn an_elements_type_comes_from_the_resolved_schema() {
    let model = QWEN_CODER.model();
    let zip = json!({"$ref": "#/$defs/zip"});
    for (own, written, meant) in [
        (zip.clone(), "75001", json!("75001")),
        (json!({"allOf": [zip], "description": "a"}), "true", json!("true")),
        (json!({"anyOf": [zip, {"type": "null"}]}), "75001", json!("75001")),
        (json!({"anyOf": [zip, {"type": "null"}]}), "None", json!(null)),
        (json!({"oneOf": [zip, {"type": "array"}]}), "{}", json!("{}")),
        (json!({"oneOf": [zip, {"type": "array"}]}), "[1]", json!([1])),
        (json!({"$ref": "#/properties/first"}), "1", json!("1")),
        (json!({"type": ["string", "integer"]}), "1.10", json!("1.10")),
        (json!({"type": ["string", "integer"]}), "12", json!(12)),
        (json!({"enum": ["1", 2]}), "1", json!("1")),
        (json!({"enum": ["1", 2]}), "2", json!(2)),
        (json!({"enum": ["1", "2"]}), "3", json!("3")),
        (json!({"const": "null"}), "null", json!("null")),
        (json!({"type": "string", "pattern": "("}), "1", json!("1")),
        (json!({"type": "array", "uniqueItems": true}), "['a', True,]", json!(["a", true])),
        (json!({"type": "boolean"}), "False", json!(false)),
        (json!({}), "1.5", json!(1.5)),
    ] {
        let properties = json!({"first": zip, "a": own});
        let parameters = json!({"type": "object", "properties": properties, "$defs": {"zip": {"type": "string"}}});
        let found = model.read(&offering(vec![tool("f", parameters)]), &QWEN_CODER.call("f", &json!({"a": written})));
        assert_eq!(found.calls(), json!([["f", {"a": meant}]]), "{own}");
    }
}

#[test]
fn arguments_become_whole_json() {
    let model = HERMES.model();
    for (written, meant) in [
        (r#"{"a": [1, 2,], "b": 1,}}"#, json!({"a": [1, 2], "b": 1})),
        (r#"{'a': 'it\'s', b: True "c": none}}"#, json!({"a": "it's", "b": true, "c": "none"})),
        (r#"{"a": {"b": [1"#, json!({"a": {"b": [1]}})),
        (r#"{"a": [1}}"#, json!({"a": [1]})),
        (r#"{"a": , "b":"#, json!({"a": null, "b": null})),
        (r#"{"a": "say "hi" now"}}"#, json!({"a": "say \"hi\" now"})),
        (r#"{"a": "print("hi", x)", "b": "f("c", "d")",}}"#, json!({"a": "print(\"hi\", x)", "b": "f(\"c\", \"d\")"})),
        ("{\"a\": \"1\n\t2\"}}", json!({"a": "1\n\t2"})),
        (r#"{"a": "C:\users\d+ \ud83d \ud83c\udf0a"}}"#, json!({"a": "C:\\users\\d+ \u{fffd} \u{1f30a}"})),
        (r#"{"a": "open}}"#, json!({"a": "open"})),
        (r#"{"a": 1}, "id": 7}"#, json!({"a": 1})),
        (r#""{\"a\": 1"}"#, json!({"a": 1})),
        ("null}", json!({})),
    ] {
        let reply = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {written}\n</tool_call>");
        let found = model.read(&conversation(), &reply);
        assert_eq!((&*found.text, found.calls()), ("", json!([["f", meant]])), "{written}");
    }
}

#[test]
fn a_call_in_json_may_take_other_forms() {
    let days = json!({"days": 2});
    let replies = [
        "{\"name\": \"tide\", \"arguments\": {\"days\": 2}}\n</tool_call>",
        r#"<tool_call>{{"name": "tide", "arguments": {"days": 2}}}</tool_call></tool_call>"#,
        r#"<tool_call>{"name": "tide", "days": 2}</tool_call>"#,
        r#"<tool_call>[{"type": "function", "function": {"name": "tide", "arguments": {"days": 2}}}]"#,
    ];
    assert_calls(&HERMES, days.clone(), &replies);
    assert_texts(&HERMES, &[r#"{"name": "tide", "arguments": {"days": 2}}"#]);
    let replies = [
        r#"<|python_tag|>{"type": "function", "name": "tide", "parameters": {"days": 2}}"#,
        "\n{\n  \"parameters\": {\"days\": 2},\n  \"name\": \"tide\"\n};",
    ];
    assert_calls(&LLAMA, days.clone(), &replies);
    let answers = [
        r#"{"name": "Ann", "parameters": {}}"#,
        r#"{"name": "tide", "height": 2}"#,
        r#"Send {"name": "tide", "parameters": {}} to it."#,
        "{ x }",
    ];
    assert_texts(&LLAMA, &answers);
    let replies = [
        r#"<tool_call>[{"arguments": {"days": 2}, "name": "tide"}]"#,
        r#"[{"name": "tide", "arguments": {"days": 2}}]"#,
    ];
    assert_calls(&GRANITE_3, days.clone(), &replies);
    let replies = [r#"[TOOL_CALLS]tide{"days": 2}"#, r#"[TOOL_CALLS] [{"name": "tide", "arguments": {"days": 2}}]"#];
    assert_calls(&MINISTRAL, days, &replies);

    let one = r#"{"name": "tide", "arguments": {}}"#;
    for (family, reply) in [
        (&LLAMA, format!("{one}; {one}\nDone.")),
        (&NEMO, format!("[TOOL_CALLS][{one}, {one}] Done.")),
        (&HERMES, format!("<tool_call>{one}\n{one}</tool_call>Done.")),
        (&MINISTRAL, "[TOOL_CALLS]tide[ARGS][TOOL_CALLS]tide[ARGS]{}Done.".into()),
    ] {
        let found = family.model().read(&conversation(), &reply);
        assert_eq!((&*found.text, found.calls()), ("Done.", json!([["tide", {}], ["tide", {}]])), "{reply}");
    }
}

#[test]
fn stray_marks_of_gpt_oss_and_gemma_change_nothing() {
    let replies = [
        r#"<|channel|>commentary to=functions.tide<|channel|>commentary<|message|>{"port": "a"}<|call|>"#,
        r#"<|channel|>analysis<|message|>Hm.<|channel|>commentary to=tide json<|message|><|message|>{"port": "a"}"#,
        r#"<|start|>assistant<|channel|>commentary <|constrain|>functions.tide<|message|>{"port": "a"<|end|>"#,
        r#"<|channel|>commentary to=repo_browser.tide code<|message|>{"port": "a"}"#,
        r#"<|channel|>commentary to=function.tide<|message|>{"port": "a"}"#,
        r#"<|channel|>comment to=functions.tide <|constrain|>json{"port": "a"}}<|end|><|start|>assistant"#,
    ];
    assert_calls(&HARMONY, json!({"port": "a"}), &replies);
    let replies = [
        "call:tide{port:<|\"|>a<|\"|>}<tool_call|>",
        "<|tool_call><|tool_call>call:tide{port:<|\"|>a<|\"|><tool_call|><tool_call|><channel|>",
        "<channel|><|tool_call>tide{port:<|\"|>a}<tool_call|>",
        "<|tool_call>call:tide{port:a}}<tool_call|><|tool_response>",
    ];
    assert_calls(&GEMMA, json!({"port": "a"}), &replies);

    for written in ["{port:QaQQ,days:2}", "{port:aQ,days:2Q}", "{port:QaQ,<channel|>days:2}", "{days:2,port:QaQQ}"] {
        let reply = format!("<|tool_call>call:tide{}<tool_call|>", written.replace('Q', "<|\"|>"));
        assert_calls(&GEMMA, json!({"port": "a", "days": 2}), &[&reply]);
    }

    assert_texts(&GEMMA, &["An example call: tide {days: 2}"]);

    let harmony = HARMONY.model();
    let gemma = GEMMA.model();
    for (model, reply) in [
        (&harmony, "<|channel|>analysis<|message|>Hm.<|end|>At dawn."),
        (&harmony, "<|channel|>analysis<|message|>H<|message|>m.<|channel|>final<|message|>At<|end|> dawn.<|end|>"),
        (&harmony, "<|channel|>analysis<|message|>Hm.<|end|><|end|><|start|>assistant<|channel|>final At dawn."),
        (&harmony, "<|channel|><|channel|>analysis<|message|>Hm.<|start|>assistant<|message|>At <|constrain|>dawn."),
        (&gemma, "At <|channel>thought\nHm.<channel|>dawn.<tool_call|>"),
        (&gemma, "<|channel>thought\n<|channel>thought\nHm.<channel|><channel|>At<|tool_call> dawn.<|\"|>"),
    ] {
        let found = model.read(&conversation(), reply);
        assert_eq!([found.reasoning, found.text], ["Hm.", "At dawn."], "{reply}");
    }
    let bare = harmony.read(&conversation(), "<|channel|>commentary to=functions.patch<|message|>*** Begin\n+a\n");
    assert_eq!(bare.calls(), json!([["patch", {"input": "*** Begin\n+a\n"}]]));
}

#[test]
fn granites_answer_loses_its_marks_only_after_reasoning() {
    let found = GRANITE_3.model().read(&conversation(), "<think>Hm.</think><response>At dawn.</response>");
    assert_eq!([found.reasoning, found.text], ["Hm.", "At dawn."]);
    assert_texts(&GRANITE_3, &["<response>At dawn.</response>"]);
}

#[test]
fn the_parser_starts_in_the_state_that_the_prompt_ends_in() {
    let tokenizer = GEMMA.model().tokenizer;
    let read = |source: &str, reply: &str| {
        let conversation = Conversation { messages: vec![Message::new("user", "hi")], ..Conversation::default() };
        let prompt = ChatTemplate::new(source, &tokenizer).unwrap().prompt(&tokenizer, &conversation).unwrap();
        let found = Reply::read(prompt.parser, [reply], false);
        [found.reasoning, found.text]
    };
    let gemma = "{# <channel|> #}<tool_response|><|channel>thought\n\n";
    assert_eq!(read(gemma, "Hm.<channel|>At dawn."), ["Hm.", "At dawn."]);
    assert_eq!(read(&format!("{gemma}<channel|>"), "At dawn."), ["", "At dawn."]);
    assert_eq!(read("[/INST][THINK]", "Hm.[/THINK]At dawn."), ["Hm.", "At dawn."]);
    assert_eq!(read("<think>\n</think>", "</think>At dawn."), ["", "At dawn."]);
}

#[test]
fn functiongemma_has_gemmas_notation_with_other_marks() {
    let tokenizer = R1.model().tokenizer;
    let template = ChatTemplate::new("{# <start_function_call> #}", &tokenizer).unwrap();
    let reply = "<start_function_call>call:tide{port:<escape>1<escape>}<end_function_call><start_function_response>";
    let found = Reply::read(template.prompt(&tokenizer, &conversation()).unwrap().parser, [reply], false);
    assert_eq!((&*found.text, found.calls()), ("", json!([["tide", {"port": "1"}]])));
}
