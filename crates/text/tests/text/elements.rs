//! What is particular to the notations of DeepSeek, GLM, Kimi, MiniMax, Muse and Nemotron.

use outcore_text::{Conversation, Tool};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::common::notations::*;
use crate::common::reading::{Reply, characters, follows};

/// The families whose values need no line of their own.
const INLINE: [&Family; 6] = [&DEEPSEEK_V3_2, &DEEPSEEK_V4, &GLM_4_6, &GLM_4_7, &MINIMAX, &MUSE];

fn forced(conversation: Conversation) -> Conversation {
    Conversation { must_call: true, ..conversation }
}

fn taking(schema: Value) -> Conversation {
    offering(vec![tool("f", json!({"properties": {"a": schema}, "required": ["a"]}))])
}

#[test]
fn a_string_keeps_its_white_space_and_its_half_marks_with_and_without_a_grammar() {
    const PARTS: &[&str] = &["\n", " ", "  ", "\t", "a", "1", "\"", "\\", "<", "</", ">", "</arg_", "</param", "é"];
    for family in INLINE {
        let model = family.model();
        let conversation = taking(json!({"type": "string"}));
        let [free, held] = [conversation.clone(), forced(conversation)].map(|it| model.prompt(&it));
        let check = |parts: Vec<&str>| {
            let arguments = json!({"a": parts.concat()});
            let reply = family.reply(&family.call("f", &arguments));
            prop_assert!(follows(&held, &model.tokenizer, &reply));
            for prompt in [&free, &held] {
                let found = Reply::read(prompt.parser.clone(), characters(&reply), false);
                prop_assert_eq!(found.calls(), json!([["f", arguments]]));
            }
            Ok(())
        };
        let config =
            ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
        TestRunner::new(config).run(&vec(select(PARTS), 0..6), check).expect(family.template);
    }
}

#[test]
fn a_closing_mark_inside_json_does_not_end_a_value() {
    let arguments = json!({"a": ["</arg_value>", "\"</parameter>", "</atem:parameter>\\"]});
    for family in [&GLM_4_7, &MINIMAX, &MUSE] {
        let (model, reply) = (family.model(), family.reply(&family.call("f", &arguments)));
        let free = taking(json!({"type": "array"}));
        let held = forced(free.clone());
        assert!(model.allows(&held, &reply), "{reply}");
        for conversation in [free, held] {
            assert_eq!(model.read(&conversation, &reply).calls(), json!([["f", arguments]]), "{reply}");
        }
    }
}

#[test]
fn dsml_tells_a_string_from_json_where_the_schema_allows_both() {
    let model = DEEPSEEK_V4.model();
    for (schema, values) in [
        (json!({"type": ["string", "integer"]}), [json!("12"), json!(12)]),
        (json!({"type": ["string", "null"]}), [json!("null"), json!(null)]),
        (json!({"enum": ["1", 1]}), [json!("1"), json!(1)]),
        (json!({}), [json!("[1]"), json!([1])]),
    ] {
        for arguments in values.map(|value| json!({"a": value})) {
            let (free, reply) = (taking(schema.clone()), DEEPSEEK_V4.reply(&DEEPSEEK_V4.call("f", &arguments)));
            let held = forced(free.clone());
            assert!(model.allows(&held, &reply), "{schema} {reply}");
            for conversation in [free, held] {
                assert_eq!(model.read(&conversation, &reply).calls(), json!([["f", arguments]]), "{schema}");
            }
        }
    }
    for (kind, written, meant) in [("integer", json!("12"), json!(12)), ("string", json!(12), json!("12"))] {
        let reply = DEEPSEEK_V4.reply(&DEEPSEEK_V4.call("f", &json!({"a": written})));
        let free = taking(json!({"type": kind}));
        assert_eq!(model.read(&free, &reply).calls(), json!([["f", {"a": meant}]]));
        assert!(!model.allows(&forced(free), &reply), "{reply}");
    }
}

#[test]
fn a_call_may_lack_any_one_mark_that_the_others_imply() {
    let arguments = json!({"days": 2, "port": "a"});
    for (family, marks) in [
        (&DEEPSEEK_V4, &["<｜DSML｜tool_calls>", " string=\"true\"", "</｜DSML｜invoke>", "</｜DSML｜tool_calls>"][..]),
        (&MINIMAX, &["<minimax:tool_call>", "</invoke>", "</minimax:tool_call>", "\""]),
        (&GLM_4_7, &["<arg_value>", "</arg_value>", "</tool_call>"]),
        (
            &KIMI,
            &["<|tool_calls_section_begin|>", "functions.", ":0", "<|tool_call_argument_begin|>", "<|tool_call_end|>"],
        ),
        (
            &MUSE,
            &[
                "<atem:function_calls>",
                "</atem:invoke>",
                "</atem:function_calls>",
                "</atem:invoke>\n</atem:function_calls>",
            ],
        ),
    ] {
        let model = family.model();
        let between = family.answer_header().map_or("", |_| family.reasoning[1]);
        for mark in marks {
            let damaged = family.call("tide", &arguments).replace(mark, "");
            for count in [1, 2] {
                let reply = family.reply(&vec![&*damaged; count].join(between));
                let found = model.read(&conversation(), &reply);
                let calls = json!(vec![json!(["tide", arguments]); count]);
                assert_eq!((&*found.text, found.calls()), ("", calls), "{reply}");
            }
        }
    }
}

#[test]
fn a_grammar_lets_calls_follow_each_other_as_their_templates_have_them() {
    for (family, section, separator, last) in [
        (&NEMOTRON, ["", ""], "\n", "\n"),
        (&LAGUNA_XS, ["", ""], "", "\n"),
        (&GLM_4_7, ["", ""], "", ""),
        (&MUSE, ["", ""], "<|eom|><|start|>assistant", ""),
        (&KIMI, ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"], "", ""),
        (&MINIMAX, ["<minimax:tool_call>\n", "\n</minimax:tool_call>"], "\n", ""),
        (&DEEPSEEK_V3_2, ["\n\n<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"], "\n", ""),
    ] {
        let [open, close] = section;
        let calls = [("tide", json!({"days": 1})), ("patch", json!({"input": "a"}))];
        let written = calls.each_ref().map(|(name, arguments)| family.call(name, arguments));
        let inner = written.each_ref().map(|call| &call[open.len()..call.len() - close.len()]);
        let reply = family.reply(&[open, &inner.join(separator), close, last].concat());
        let (model, mut strict) = (family.model(), conversation());
        strict.tools[0].strict = true;
        for conversation in [forced(conversation()), strict] {
            assert!(model.allows(&conversation, &reply), "{reply}");
            let found = model.read(&conversation, &reply);
            assert_eq!((&*found.text, found.calls()), ("", json!(calls)), "{reply}");
            assert!(!model.allows(&Conversation { one_call: true, ..conversation }, &reply), "{reply}");
        }
    }
}

#[test]
fn a_name_may_start_like_another_and_a_forbidden_one_stays_out() {
    let tools = ["search", "use", "search_all"].map(|name| tool(name, json!({"properties": {}})));
    let [search, short, longer] = tools;
    let conversation = offering(vec![search, short, Tool { allowed: false, ..longer }]);
    for family in [&MUSE, &GLM_4_7, &KIMI] {
        let model = family.model();
        let allows = |name: &str| model.allows(&conversation, &family.reply(&family.call(name, &json!({}))));
        assert!(allows("search") && allows("use") && !allows("search_all"), "{}", family.template);
    }
}

#[test]
fn muse_may_speak_before_its_call_and_may_send_json() {
    let (model, mut strict) = (MUSE.model(), conversation());
    strict.tools[0].strict = true;
    let reply =
        |days: u32| MUSE.answer(&["So.", MUSE.reasoning[1], &MUSE.call("tide", &json!({"days": days}))].concat());
    assert!(model.allows(&strict, &reply(2)) && !model.allows(&strict, &reply(4)));
    let found = model.read(&strict, &reply(2));
    assert_eq!((&*found.text, found.calls()), ("So.", json!([["tide", {"days": 2}]])));
    let found = model.read(&conversation(), " to=tide<|message|>{\"days\": 2}");
    assert_eq!(found.calls(), json!([["tide", {"days": 2}]]));
}
