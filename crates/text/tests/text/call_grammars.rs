//! How a grammar holds each family to its notation for calls.

use outcore_text::{Conversation, Tool};
use serde_json::json;

use crate::common::notations::*;
use crate::common::reading::follows;

#[test]
fn each_familys_grammar_lets_through_its_own_calls_and_no_others() {
    for family in FAMILIES {
        let (model, name) = (family.model(), family.template);
        let call = family.reply(&family.call("tide", &ARGUMENTS));
        let wrong = family.reply(&family.call("tide", &json!({"days": 4})));
        let text = family.answer("At {dawn}.");

        let forced = Conversation { must_call: true, ..conversation() };
        assert!(model.allows(&forced, &call), "{name}");
        assert!(!model.allows(&forced, &wrong) && !model.allows(&forced, &text), "{name}");
        assert_eq!(model.read(&forced, &call).calls(), json!([["tide", *ARGUMENTS]]), "{name}");

        let mut strict = conversation();
        strict.tools[0].strict = true;
        let other = family.reply(&family.call("patch", &json!({"any": 1})));
        assert!([&call, &text, &other].iter().all(|reply| model.allows(&strict, reply)), "{name}");
        assert!(!model.allows(&strict, &wrong), "{name}");

        let mut forbidden = conversation();
        forbidden.tools.iter_mut().for_each(|tool| tool.allowed = false);
        assert!(model.allows(&forbidden, &text) && !model.allows(&forbidden, &call), "{name}");

        let schema = json!({"properties": {"name": {"type": "string"}}, "type": "object"});
        let shaped = Conversation { schema: Some(schema), ..conversation() };
        let answer = family.answer("{\"name\": \"Ann\"}");
        assert!(model.allows(&shaped, &answer) && !model.allows(&shaped, &text), "{name}");
        assert!(model.allows(&shaped, &call), "{name}");
        assert_eq!(model.read(&shaped, &answer).text, "{\"name\": \"Ann\"}");
    }
}

#[test]
fn a_call_of_a_strict_tool_that_lacks_its_opening_mark_is_enforced_or_is_text() {
    let mut strict = conversation();
    strict.tools[0].strict = true;
    let bare = |family: &Family, days: u32| family.call("tide", &json!({"days": days})).replace("<tool_call>\n", "");
    let coder = QWEN_CODER.model();
    assert!(coder.allows(&strict, &bare(&QWEN_CODER, 2)) && !coder.allows(&strict, &bare(&QWEN_CODER, 4)));
    assert_eq!(coder.read(&strict, &bare(&QWEN_CODER, 2)).calls(), json!([["tide", {"days": 2}]]));
    assert_eq!(HERMES.model().read(&strict, &bare(&HERMES, 4)).calls(), json!([]));
}

#[test]
fn a_forced_call_keeps_all_of_its_schema_but_what_no_grammar_can_enforce() {
    let odd_parameters = [
        (json!({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": true}), json!([1, 1]), json!([3])),
        (json!({"type": "integer", "maximum": 5, "not": {"multipleOf": 2}}), json!(2), json!(7)),
        (json!({"oneOf": [{"type": "integer", "minimum": 0}, {"enum": [1]}]}), json!(1), json!(-1)),
        (json!({"type": "integer", "$ref": "#/nowhere"}), json!(1), json!(true)),
        (json!({"type": "array", "items": {"type": "text"}, "maxItems": 1}), json!([1]), json!([1, 2])),
    ];
    for family in [&HERMES, &QWEN_XML, &GEMMA, &MINISTRAL, &DEEPSEEK_V4] {
        let model = family.model();
        for (odd, passes, fails) in &odd_parameters {
            let properties = json!({"days": {"enum": [1, 2]}, "odd": odd});
            let parameters = json!({"type": "object", "properties": properties, "required": ["days", "odd"]});
            let prompt = model.prompt(&Conversation { must_call: true, ..offering(vec![tool("f", parameters)]) });
            let allows = |arguments| follows(&prompt, &model.tokenizer, &family.reply(&family.call("f", &arguments)));
            assert!(allows(json!({"days": 1, "odd": passes})), "{} {odd}", family.template);
            for wrong in [json!({"days": 1, "odd": fails}), json!({"days": 3, "odd": passes}), json!({"days": 1})] {
                assert!(!allows(wrong.clone()), "{} {odd} {wrong}", family.template);
            }
        }
    }
}

#[test]
fn parameters_may_be_a_reference_a_choice_or_free() {
    let node = json!({"type": "object", "properties": {"id": {"type": "string"}, "next": {"$ref": "#/$defs/node"}}});
    let either = json!({"anyOf": [
        {"properties": {"a": {"type": "integer"}}, "required": ["a"]},
        {"properties": {"b": {"type": ["string", "null"]}}, "required": ["b"]},
    ]});
    for family in [&HERMES, &QWEN_XML, &GEMMA, &DEEPSEEK_V4, &GLM_4_7] {
        let model = family.model();
        for (parameters, arguments) in [
            (json!({"$ref": "#/$defs/node", "$defs": {"node": node}}), json!({"id": "1", "next": {"id": "2"}})),
            (either.clone(), json!({"b": "1"})),
            (either.clone(), json!({"b": null})),
            (json!({"additionalProperties": {"type": "string"}}), json!({"any": "1"})),
            (json!({"type": "object"}), json!({"any": [{"a": "b"}, 1]})),
        ] {
            let tools = vec![Tool { strict: true, ..tool("f", parameters) }];
            let (conversation, reply) = (offering(tools), family.reply(&family.call("f", &arguments)));
            assert!(model.allows(&conversation, &reply), "{reply}");
            assert_eq!(model.read(&conversation, &reply).calls(), json!([["f", arguments]]));
        }
    }
}

#[test]
fn a_reply_may_end_inside_its_reasoning_unless_its_form_is_forced() {
    let mut strict = conversation();
    strict.tools[0].strict = true;
    let forced = Conversation { must_call: true, ..conversation() };
    let shaped = Conversation { schema: Some(json!({"type": "integer"})), ..conversation() };
    for family in FAMILIES.into_iter().filter(|family| family.reasons()) {
        let model = family.model();
        let call = if family.controls.is_empty() { family.call("tide", &ARGUMENTS) } else { String::new() };
        let reply = format!("{}Hm.{call}", family.reasoning[0]);
        assert!(model.allows(&strict, &reply), "{}", family.template);
        assert!(!model.allows(&forced, &reply) && !model.allows(&shaped, &reply), "{}", family.template);
    }
}
