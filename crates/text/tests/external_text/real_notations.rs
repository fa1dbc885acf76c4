//! How each family's real template prompts it, and its calls under a real vocabulary.

use outcore_text::{Message, ToolCall};
use serde_json::json;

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
            // The user's message spells that mark too, and Granite's system message names it.
            let named = usize::from(family.template == GRANITE_3.template);
            assert_eq!(ids.iter().filter(|&&id| id == written_ids[0]).count(), 2 + named, "{prompt}");
        }
    }
}

#[test]
fn text_and_a_strict_call_pass_under_a_real_vocabulary_with_many_tools() {
    for (family, vocabulary) in [(&HERMES, "qwen2"), (&QWEN_XML, "qwen2"), (&LLAMA, "llama-bpe")] {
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
