//! Random tokens under the grammar of each family's forced call.

use outcore_text::Conversation;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::common::notations::*;
use crate::common::reading::{Reply, characters};

#[test]
fn random_tokens_under_each_familys_forced_call_parse_as_a_valid_call() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for family in FAMILIES {
        let model = family.model();
        let mut conversation = Conversation { must_call: true, ..conversation() };
        conversation.tools.truncate(1);
        conversation.tools[0].function["parameters"]["$defs"]["name"]["maxLength"] = 3.into();
        let prompt = model.prompt(&conversation);
        for _ in 0..10 {
            let mut constraint = prompt.grammar.as_ref().unwrap().start();
            let start = family.reply("");
            let mut ids = model.tokenizer.encode(&start).unwrap();
            constraint.accept(&ids).unwrap();
            loop {
                let mut logits = vec![0.0; model.tokenizer.vocabulary_size()];
                constraint.mask(&mut logits).unwrap();
                let allowed: Vec<u32> = (0..).zip(logits).filter(|it| it.1 == 0.0).map(|it| it.0).collect();
                let id = allowed[random.next_u32() as usize % allowed.len()];
                if model.tokenizer.is_end(id) {
                    break;
                }
                constraint.accept(&[id]).unwrap();
                ids.push(id);
            }
            let reply = model.tokenizer.decode(&ids);
            let found = Reply::read(prompt.parser.clone(), characters(&reply), false);
            assert!(found.text.is_empty() && found.calls()[0].is_array(), "{reply}");
            for call in found.calls().as_array().unwrap() {
                let arguments = &call[1];
                assert!(call[0] == "tide" && (1..=3).contains(&arguments["days"].as_i64().unwrap()), "{reply}");
                assert!(arguments.get("port").is_none_or(|it| it.as_str().unwrap().chars().count() <= 3), "{reply}");
                let mut stops = arguments["stops"].as_array().into_iter().flatten();
                assert!(stops.all(|stop| stop["at"] == "dawn" || stop["at"] == "12"), "{reply}");
            }
        }
    }
}
