//! How each family's reasoning and calls are parsed.

use outcore_text::{Conversation, Piece};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

use crate::common::notations::*;
use crate::common::reading::{Reply, characters};

#[test]
fn each_family_reasons_and_calls_in_its_own_notation() {
    for family in FAMILIES {
        let found = family.model().read(&conversation(), &family.reply(&family.call("tide", &ARGUMENTS)));
        assert_eq!(found.calls(), json!([["tide", *ARGUMENTS]]), "{}", family.template);
        assert_eq!([found.reasoning, found.text], [if family.reasons() { "Hm." } else { "" }, ""]);
    }
}

#[test]
fn a_long_string_with_marks_in_it_comes_through_exactly() {
    let lines = "*** Update File: a.xml\n@@\n <tool_call>\n <function=f>\n <parameter=input>\n-a\n </parameter>\n \
        </function>\n </tool_call>\n+</parameter>\n+</think> [TOOL_CALLS ```json\n\
        +\t\"\\n\" \\ 'é' \u{1f30a} }}\r\n\n";
    let arguments = json!({"input": format!("\n  {}", lines.repeat(4))});
    for family in FAMILIES {
        let model = family.model();
        let reply = family.reply(&family.call("patch", &arguments));
        // Under a grammar, MiniMax's string ends at its first `</parameter>`.
        for must_call in [false, family.template != MINIMAX.template] {
            let conversation = Conversation { must_call, ..conversation() };
            assert!(!must_call || model.allows(&conversation, &reply), "{}", family.template);
            assert_eq!(model.read(&conversation, &reply).calls(), json!([["patch", arguments]]), "{}", family.template);
            // The string is passed on as it comes.
            let early = model.prompt(&conversation).parser.push(&reply[..reply.find("@@").unwrap()]);
            assert!(matches!(early.last(), Some(Piece::Arguments(json)) if json.contains("a.xml")), "{early:?}");
        }
    }
}

#[test]
fn a_strict_tools_call_inside_reasoning_counts_if_it_is_valid() {
    let mut strict = conversation();
    strict.tools[0].strict = true;
    let invalid = [
        json!({"days": 4}),
        json!({"port": "a"}),
        json!({"days": 2, "other": 1}),
        json!({"days": 2, "stops": [{"at": "noon"}]}),
        json!({"days": 2, "stops": [{"at": "12"}, {"at": "12"}, {"at": "12"}]}),
    ];
    for family in FAMILIES.into_iter().filter(|family| family.reasons() && family.answer_header().is_none()) {
        let model = family.model();
        let read =
            |arguments| model.read(&strict, &format!("{}Hm.{}", family.reasoning[0], family.call("tide", arguments)));
        assert_eq!(read(&ARGUMENTS).calls(), json!([["tide", *ARGUMENTS]]), "{}", family.template);
        invalid.iter().for_each(|arguments| assert_eq!(read(arguments).calls(), json!([]), "{arguments}"));
    }
}

#[test]
fn a_whole_call_that_ends_the_reply_inside_reasoning_is_a_call_and_a_mention_is_none() {
    for family in FAMILIES.into_iter().filter(|family| family.reasons() && family.answer_header().is_none()) {
        let model = family.model();
        let [open, close] = family.reasoning;
        let call = family.call("tide", &ARGUMENTS);
        let read = |reasoning: &str, rest: &str| model.read(&conversation(), &format!("{open}{reasoning}{rest}"));
        for (reasoning, rest) in [("Hm.", call.clone()), ("Hm.", format!("\n{call}{close}"))] {
            let found = read(reasoning, &rest);
            assert_eq!((&*found.reasoning, found.calls()), (reasoning, json!([["tide", *ARGUMENTS]])), "{rest}");
        }
        let unfinished = &call[..call.find("750").unwrap()];
        for (rest, text) in [
            (format!("{call} would do"), ""),
            (format!("{call}{close}No."), "No."),
            (unfinished.into(), ""),
            (format!("{unfinished}{close}No."), "No."),
            (family.call("other", &ARGUMENTS), ""),
        ] {
            let found = read("Say ", &rest);
            assert_eq!((&*found.text, found.calls()), (text, json!([])), "{rest}");
            assert!(found.reasoning.contains("stops") || found.reasoning.contains("port"), "{rest}");
        }
        let other = family.call("patch", &json!({"input": "a"}));
        for rest in [format!("{call}, or rather {other}"), format!("{call}{close}{other}")] {
            assert_eq!(read("Say ", &rest).calls(), json!([["patch", {"input": "a"}]]), "{rest}");
        }
        let cut = Reply::read(model.prompt(&conversation()).parser, [open, "Say ", &call], true);
        assert_eq!(cut.pieces, [Piece::Reasoning(format!("Say {call}"))]);
    }
}

#[test]
fn any_damage_and_any_cutting_give_the_same_pieces_and_whole_arguments() {
    for family in FAMILIES {
        let model = family.model();
        let call = family.call("tide", &ARGUMENTS);
        let text = family.reply(&format!("So.\n{call}\n{}", family.call("patch", &json!({"input": "a\n\"b\""}))));
        let words: Vec<&str> = text.split_inclusive(['>', ']', '\n', '{', ' ', '"', ':']).collect();
        let long_space = " ".repeat(1020);
        let mut noise = vec![&*call, "\\u", "\\ud83c", "\\udf0a", "null", "1e999", "```", "to=", &long_space];
        noise.extend(
            characters("\"'{}[]<>:,=/\\ \né\u{1f30a}\0").chain(family.controls.split(' ')).chain(words.clone()),
        );
        let parsers = [
            model.prompt(&conversation()).parser,
            model.prompt(&Conversation { one_call: true, ..conversation() }).parser.stopping_at(&["o.\n ".into()]),
            model.prompt(&Conversation { must_call: true, ..conversation() }).parser,
        ];
        let config = ProptestConfig {
            cases: crate::fixtures::damaged_replies(),
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let edits = vec(
            (0..words.len(), any::<bool>(), vec(select(noise.into_iter().map(String::from).collect::<Vec<_>>()), 0..3)),
            0..6,
        );
        let cases = (0..parsers.len(), edits, 0..2 * words.len(), vec(1..9_usize, 1..9), any::<bool>());
        let result = TestRunner::new(config).run(&cases, |(parser, edits, length, sizes, is_cut)| {
            let mut parts: Vec<String> = words.iter().map(|&word| word.into()).collect();
            for (at, keeps, added) in edits {
                parts[at] = added.concat() + if keeps { &parts[at] } else { "" };
            }
            parts.truncate(length);
            let text = parts.concat();
            let mut left = characters(&text).peekable();
            let mut sizes = sizes.into_iter().cycle();
            let next = || left.peek().is_some().then(|| left.by_ref().take(sizes.next().unwrap()).collect());
            let chunks: Vec<String> = std::iter::from_fn(next).collect();
            let whole = Reply::read(parsers[parser].clone(), [&*text], is_cut);
            let streamed = Reply::read(parsers[parser].clone(), chunks.iter().map(String::as_str), is_cut);
            prop_assert_eq!(&streamed, &whole, "{:?}", text);
            prop_assert!(is_cut || whole.calls().is_array());
            Ok(())
        });
        assert!(result.is_ok(), "{}: {}", family.template, result.unwrap_err());
    }
}
