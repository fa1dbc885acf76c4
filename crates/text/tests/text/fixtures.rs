//! The tokenizer of `outcore-test-models`, and stand-ins for each family's vocabulary and template.

use outcore_test_models::tiny;
use outcore_text::Tokenizer;

pub use crate::common::fixture::*;
use crate::common::notations::{Family, GRANITE_3, HARMONY, LLAMA};

impl Fixture {
    pub fn tiny() -> Self {
        Self::with_files(["tokenizer.json", "tokenizer_config.json"].map(|file| tiny("qwen3").join(file)))
    }

    /// The tiny vocabulary, with the family's control tokens.
    pub fn family(name: &str) -> Self {
        let fixture = Self::tiny();
        fixture.add_controls(match name {
            "qwen35" => "",
            "gpt-oss" => HARMONY.controls,
            _ => panic!("{name} has no stand-in"),
        });
        fixture
    }
}

/// For a test that any tokenizer suits.
pub fn any_tokenizer() -> Tokenizer {
    load(&tiny("qwen3")).unwrap()
}

/// A template with the family's marks in a comment. It opens the reasoning where the family's replies do not.
pub fn template_source(family: &Family) -> String {
    let [open, close] = family.reasoning;
    let ending = if family.reasons() && open.is_empty() { "<think>\n" } else { "" };
    let signs = match family.template {
        name if name == LLAMA.template => "<|start_header_id|>ipython",
        name if name == GRANITE_3.template => "<|start_of_role|><response></response>",
        _ => "",
    };
    let call = family.call("f", &serde_json::json!({"a": "b"}));
    let marks = [signs, &call, &family.answer(""), open, close].join(" ");
    format!("{{# tools {marks} #}}{{{{ messages[0].content }}}}assistant\n{ending}")
}

/// How many a test tries for each family.
pub fn damaged_replies() -> u32 {
    proptest::test_runner::Config::default().cases / 4
}
