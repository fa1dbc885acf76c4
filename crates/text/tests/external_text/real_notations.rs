//! How each family's real template prompts it, and its calls under a real vocabulary.

use outcore_text::{Conversation, Message, ToolCall};
use serde_json::json;

use crate::common::conversations;
use crate::common::notations::*;
use crate::fixtures::*;

#[test]
fn each_family_sees_its_tools_and_its_earlier_calls_as_it_writes_them() {
    for family in FAMILIES {
        let model = family.model();
        let call = |id: &str, days: u32| {
            let arguments = json!({"days": days}).as_object().unwrap().clone();
            let call = ToolCall { id: id.into(), name: "tide".into(), arguments };
            let result = Message { tool_call_id: id.into(), ..Message::new("tool", format!("result {days}")) };
            [Message { tool_calls: vec![call], ..Message::new("assistant", "") }, result]
        };
        let mut conversation = conversation();
        conversation.messages[0].content = family.controls.into();
        conversation.messages.extend([call("a1b2c3d4e", 1), call("toolu_01A-long_id", 2)].concat());
        let ids = model.prompt(&conversation).ids;
        let prompt = model.tokenizer.decode(&ids);
        assert!(["patch", "result 1", "result 2"].iter().all(|text| prompt.contains(text)), "{prompt}");
        assert_eq!(prompt.contains("<tool_call>"), family.call.contains("<tool_call>"), "{prompt}");
        // gpt-oss's template has the recipient before the channel.
        let written = match family.template == HARMONY.template {
            true => "to=functions.tide<|channel|>commentary json<|message|>{\"days\": 1}".into(),
            false => family.call("tide", &json!({"days": 1})),
        };
        let written_ids = model.tokenizer.encode(&written).unwrap();
        assert!(prompt.contains(&written), "{prompt}");
        if family.controls.split(' ').any(|mark| !mark.is_empty() && written.starts_with(mark)) {
            assert!(ids.windows(written_ids.len()).any(|window| window == written_ids), "{prompt}");
            // The user's message spells that mark too, and Granite's and DeepSeek's system messages name it.
            let named = usize::from([GRANITE_3.template, DEEPSEEK_V3_1.template].contains(&family.template));
            assert_eq!(ids.iter().filter(|&&id| id == written_ids[0]).count(), 2 + named, "{prompt}");
        }
    }
}

#[test]
fn text_and_a_strict_call_pass_under_a_real_vocabulary_with_many_tools() {
    for (family, vocabulary) in [
        (&HERMES, "qwen2"),
        (&QWEN_XML, "qwen2"),
        (&LLAMA, "llama-bpe"),
        (&GLM_4_7, "qwen2"),
        (&DEEPSEEK_V4, "deepseek-coder"),
    ] {
        let path = oracle("OUTCORE_TEST_LLAMA_SOURCE").join(format!("models/ggml-vocab-{vocabulary}.gguf"));
        let model = family.model_with(load(&path).unwrap());
        let mut conversation = conversation();
        let parameters = conversation.tools[1].function["parameters"].clone();
        conversation.tools.extend((0..40).map(|number| tool(&format!("tool_{number}"), parameters.clone())));
        conversation.tools.iter_mut().for_each(|tool| tool.strict = true);
        let text = "See <b>{\"name\": \"tool\"}</b>.\n";
        let call = family.call("tide", &ARGUMENTS);
        let lead = if family.template == LLAMA.template { "" } else { text };
        assert!(model.allows(&conversation, &family.answer(text)), "{vocabulary}");
        assert!(model.allows(&conversation, &family.reply(&format!("{lead}{call}"))), "{vocabulary}");
    }
}

#[test]
fn reasoning_can_be_switched_off_and_on_where_the_template_opens_it() {
    for family in FAMILIES.into_iter().filter(|family| family.reasons() && family.reasoning[0].is_empty()) {
        let model = family.model();
        for (thinks, expected) in [(true, ["Hm.", ""]), (false, ["", "Hm."])] {
            let variables = conversations::object(json!({"enable_thinking": thinks}));
            let found = model.read(&Conversation { variables, ..conversation() }, "Hm.");
            assert_eq!([found.reasoning, found.text], expected, "{}", family.template);
        }
    }
}

#[test]
fn an_effort_reaches_deepseek_and_muse() {
    for (family, variables, expected) in [
        (&DEEPSEEK_V4, json!({"enable_thinking": true, "reasoning_effort": "high"}), "Effort: Absolute maximum"),
        (&DEEPSEEK_V4, json!({"enable_thinking": true, "reasoning_effort": "xhigh"}), "Effort: Beyond maximum"),
        (&MUSE, json!({"enable_thinking": true, "reasoning_effort": "medium"}), "Reasoning strength: medium."),
        (&MUSE, json!({"enable_thinking": false}), "Reasoning strength: low."),
    ] {
        let model = family.model();
        let prompt = model.prompt(&Conversation { variables: conversations::object(variables), ..conversation() });
        assert!(model.tokenizer.decode(&prompt.ids).contains(expected), "{expected}");
    }
}

#[test]
fn results_go_with_their_calls_in_whatever_order_they_come() {
    let mut swapped = conversations::conversation("user calls result result", true);
    swapped.messages.swap(2, 3);
    let prompt = |family: &Family| {
        let model = family.model();
        model.tokenizer.decode(&model.prompt(&swapped).ids)
    };
    for prompt in [&MUSE, &GLM_4_7, &DEEPSEEK_V4].map(prompt) {
        assert!(prompt.find("word0002t").unwrap() < prompt.find("word0003t").unwrap(), "{prompt}");
    }
    let kimi = prompt(&KIMI);
    assert!(
        ["of functions.tide:0\nword0002t", "of functions.tide:1\nword0003t"].iter().all(|it| kimi.contains(it)),
        "{kimi}"
    );
}

#[test]
fn muse_has_text_before_a_call_as_a_message_of_its_own() {
    let model = MUSE.model();
    let mut conversation = conversations::conversation("user text+call result", true);
    conversation.messages[1].content = "So.".into();
    let written = "<|start|>assistant to=user<|message|>So.<|eom|><|start|>assistant to=tide<|message|><atem:";
    assert!(model.tokenizer.decode(&model.prompt(&conversation).ids).contains(written));
}
