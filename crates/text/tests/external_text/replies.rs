//! Replies in each family's notation: how they are parsed, and how a grammar holds a model to them.

use outcore_text::{ChatTemplate, Conversation, Decoder, Message, Piece, Prompt, ReplyParser, Tokenizer, Tool};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::{Value, json};

use crate::common::reading::{characters, follows, parse};
use crate::fixtures::*;

struct Family {
    vocabulary: &'static str,
    /// A template with the family's marks. What follows its comment ends the prompt.
    template: &'static str,
    /// Reasons, says something, and calls `tide` with [`arguments`].
    reply: &'static str,
    /// What leads from the start of a reply to its answer.
    reasoning: &'static str,
}

const FAMILIES: [Family; 4] = [
    Family {
        vocabulary: "qwen35",
        template: "{# tools <tool_call> </think> #}assistant\n",
        reply: "<think>\nI could write <tool_call>{\"name\": \"no\", \"arguments\": {}}</tool_call>.\n</think>\n\n\
            One moment.\n<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"at\": \"12\", \"days\": [1, 2.5], \
            \"note\": \"a \\\"b\\\" }\\n<café>\", \"sure\": true}}\n</tool_call>",
        reasoning: "<think>\nhm\n</think>\n\n",
    },
    Family {
        vocabulary: "qwen35",
        template: "{# tools <tool_call> <function= </think> #}assistant\n<think>\n\n",
        reply: "I could write <tool_call>{\"name\": \"no\", \"arguments\": {}}</tool_call>.\n</think>\n\n\
            One moment.\n\n<tool_call>\n<function=tide>\n<parameter=at>\n12\n</parameter>\n\
            <parameter=days>\n[1, 2.5]\n</parameter>\n\
            <parameter=note>\na \"b\" }\n<café>\n</parameter>\n<parameter=sure>\ntrue\n</parameter>\n</function>\n\
            </tool_call>",
        reasoning: "hm\n</think>\n\n",
    },
    Family {
        vocabulary: "gemma4",
        template: "{# <|channel> <channel|> #}<|turn>model\n",
        reply: "<|channel>thought\nI could write <tool_call>{\"name\": \"no\", \"arguments\": {}}</tool_call>.\n\
            <channel|>One moment.<|tool_call>call:tide{at:<|\"|>12<|\"|>,days:[1, 2.5],\
            note:<|\"|>a \"b\" }\n<café><|\"|>,sure:true}<tool_call|>",
        reasoning: "<|channel>thought\nhm<channel|>",
    },
    Family {
        vocabulary: "gpt-oss",
        template: "{# <|channel|>analysis<|message|> <|channel|>final<|message|> #}<|start|>assistant",
        reply: "<|channel|>analysis<|message|>\
            I could write <tool_call>{\"name\": \"no\", \"arguments\": {}}</tool_call>.\
            <|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>\
            commentary to=functions.tide <|constrain|>json<|message|>{\"at\": \"12\", \"days\": [1, 2.5], \
            \"note\": \"a \\\"b\\\" }\\n<café>\", \"sure\": true}",
        reasoning: "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>",
    },
];

fn arguments() -> Value {
    json!({"at": "12", "days": [1, 2.5], "note": "a \"b\" }\n<café>", "sure": true})
}

fn tool(name: &str, parameters: Value) -> Tool {
    let function = json!({"name": name, "parameters": parameters}).as_object().unwrap().clone();
    Tool { function, strict: false, allowed: true }
}

fn conversation() -> Conversation {
    let properties = json!({
        "at": {"type": "string", "enum": ["12", "dawn"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "note": {"type": "string"},
        "sure": {"type": "boolean"},
    });
    let tide = json!({"properties": properties, "required": ["days"], "$defs": {"day": {"enum": [1, 2.5]}}});
    let tools = vec![tool("tide", tide), tool("time", Value::Null)];
    Conversation { messages: vec![Message::new("user", "hi")], tools, ..Conversation::default() }
}

impl Family {
    fn tokenizer(&self) -> Tokenizer {
        load(Fixture::family(self.vocabulary).folder()).unwrap()
    }

    fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Prompt {
        ChatTemplate::new(self.template, tokenizer).unwrap().prompt(tokenizer, conversation).unwrap()
    }

    fn parser(&self) -> ReplyParser {
        self.prompt(&self.tokenizer(), &conversation()).parser
    }
}

#[test]
fn each_familys_reply_is_parted_and_a_mention_is_not_a_call() {
    for family in &FAMILIES {
        let pieces = parse(family.parser(), characters(family.reply));
        let [Piece::Reasoning(reasoning), Piece::Text(text), Piece::Call(name), Piece::Arguments(json)] = &pieces[..]
        else {
            panic!("{pieces:?}")
        };
        assert_eq!(reasoning, r#"I could write <tool_call>{"name": "no", "arguments": {}}</tool_call>."#);
        assert_eq!((&**text, &**name), ("One moment.", "tide"));
        assert_eq!(serde_json::from_str::<Value>(json).unwrap(), arguments());

        let mut parser = family.parser();
        let early = parser.push(&family.reply[..family.reply.find("<café").unwrap()]);
        assert!(matches!(early.last(), Some(Piece::Arguments(json)) if json.contains(r#"\"b\" }"#)));
    }
}

#[test]
fn the_habits_of_models_are_understood() {
    let [json, xml, gemma, harmony] = FAMILIES.each_ref().map(Family::parser);
    let text = |text: &str| Piece::Text(text.into());
    let call = |name: &str, json: &str| vec![Piece::Call(name.into()), Piece::Arguments(json.into())];
    let cases = [
        (&json, " a <think> b \n", vec![text(" a <think> b \n")]),
        (&json, "see <tool_call> tags</tool_call> here", vec![text("see <tool_call> tags</tool_call> here")]),
        (&json, r#"<tool_call>{"arguments": "{\"a\":1}", "name": "f"}</tool_call>"#, call("f", r#"{"a":1}"#)),
        (
            &json,
            "<tool_call>{\"name\":\"f\",\"arguments\":{\"a\":\"</tool_call>\"}}</tool_call>\n\
             <tool_call>{\"name\":\"g\"}",
            [call("f", r#"{"a":"</tool_call>"}"#), call("g", "{}")].concat(),
        ),
        (
            &xml,
            "</think><tool_call><function=tide><parameter=sure>\nTrue\n</parameter>\
             <parameter=x>y</parameter></tool_call>",
            call("tide", r#"{"sure": true, "x": "y"}"#),
        ),
        (&gemma, "<|tool_call>call:f{1:{b:[None,-1e3]}}<tool_call|>", call("f", r#"{"1":{"b":[null,-1e3]}}"#)),
        (&harmony, " to=functions.f<|channel|>commentary json<|message|>{}", call("f", "{}")),
        (&harmony, "<|channel|>analysis to=python<|message|>1", vec![Piece::Reasoning("1".into())]),
        (&harmony, "<|channel|>fin", vec![]),
        (&harmony, "no header", vec![text("no header")]),
    ];
    for (parser, reply, expected) in cases {
        assert_eq!(parse(parser.clone(), characters(reply)), expected, "{reply}");
    }
}

#[test]
fn a_stop_string_ends_the_text_and_not_the_reasoning() {
    let parser = FAMILIES[0].parser().stopping_at(&["é.".into(), "".into(), "cafe".into()]);
    let expected = [Piece::Reasoning("é.".into()), Piece::Text("caf".into()), Piece::Stop(Some("é.".into()))];
    assert_eq!(parse(parser.clone(), characters("<think>é.</think>café. More")), expected);
    assert_eq!(parse(parser, characters("café")), [Piece::Text("café".into())]);
}

#[test]
fn a_grammar_lets_through_the_familys_own_replies_and_no_others() {
    for family in &FAMILIES {
        let tokenizer = family.tokenizer();
        let check = |change: &dyn Fn(&mut Conversation), reply: &str| {
            let mut conversation = conversation();
            change(&mut conversation);
            follows(&family.prompt(&tokenizer, &conversation), &tokenizer, reply)
        };
        let preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant";
        let call = ["One moment.\n\n", "One moment.\n", preamble, "One moment."]
            .into_iter()
            .fold(family.reply.to_owned(), |reply, text| reply.replace(text, ""));
        let [text, number] = ["the tide", "12"].map(|answer| format!("{}{answer}", family.reasoning));

        let forced = |it: &mut Conversation| it.must_call = true;
        assert!(check(&forced, &call) && !check(&forced, &text), "{call}");
        assert!(!check(&forced, &call.replace("2.5", "3")) && !check(&forced, &call.replace("tide", "tile")));
        let strict = |it: &mut Conversation| it.tools[0].strict = true;
        assert!(check(&strict, &call) && check(&strict, &text) && !check(&strict, &call.replace("2.5", "3")));
        let loose = |it: &mut Conversation| it.tools[1].strict = true;
        assert!(check(&loose, &call.replace("2.5", "3")));
        let forbidden = |it: &mut Conversation| it.tools.iter_mut().for_each(|tool| tool.allowed = false);
        assert!(check(&forbidden, &text) && !check(&forbidden, &call));
        let schema = |it: &mut Conversation| it.schema = Some(json!({"type": "integer"}));
        assert!(check(&schema, &number) && check(&schema, &call) && !check(&schema, &text));
        assert!(family.prompt(&tokenizer, &conversation()).grammar.is_none());
    }
}

#[test]
fn random_tokens_under_a_forced_call_parse_as_a_valid_call() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for family in &FAMILIES {
        let (tokenizer, mut conversation) = (family.tokenizer(), conversation());
        conversation.tools[0].function["parameters"]["properties"]["note"]["maxLength"] = 4.into();
        conversation.variables.insert("enable_thinking".into(), false.into());
        let prompt = family.prompt(&tokenizer, &Conversation { must_call: true, one_call: true, ..conversation });
        let mut tides = 0;
        for _ in 0..40 {
            let (mut constraint, mut ids) = (prompt.grammar.as_ref().unwrap().start(), Vec::new());
            while ids.last().is_none_or(|&id| !tokenizer.is_end(id)) && ids.len() < 200 {
                let mut logits = vec![0.0; tokenizer.vocabulary_size()];
                constraint.mask(&mut logits).unwrap();
                let allowed: Vec<u32> = (0..).zip(logits).filter(|it| it.1 == 0.0).map(|it| it.0).collect();
                ids.push(allowed[random.next_u32() as usize % allowed.len()]);
                constraint.accept(&ids[ids.len() - 1..]).unwrap();
                ids.extend(constraint.take_forced().unwrap());
            }
            let mut decoder = Decoder::default();
            let texts: Vec<String> = ids.iter().map(|&id| decoder.push(&tokenizer, id)).collect();
            match &parse(prompt.parser.clone(), texts.iter().map(|it| &**it))[..] {
                [Piece::Reasoning(_), ..] if ids.len() >= 200 => {}
                [.., Piece::Call(name), Piece::Arguments(json), Piece::Stop(None)] if name == "time" => {
                    assert_eq!(json, "{}")
                }
                [.., Piece::Call(name), Piece::Arguments(json), Piece::Stop(None)] if name == "tide" => {
                    let found: Value = serde_json::from_str(json).unwrap();
                    assert!(found["days"].as_array().unwrap().iter().all(|day| day == 1 || day == 2.5), "{json}");
                    assert!(found.get("at").is_none_or(|at| at == "12" || at == "dawn"), "{json}");
                    assert!(found.get("note").is_none_or(|it| it.as_str().unwrap().chars().count() <= 4), "{json}");
                    assert!(found.get("sure").is_none_or(Value::is_boolean), "{json}");
                    tides += 1;
                }
                other => panic!("{other:?} from {}", texts.concat()),
            }
        }
        assert!(tides >= 3, "{}: {tides}", family.template);
    }
}

/// Requires a call of `f`.
fn forcing(parameters: Value) -> Conversation {
    Conversation { tools: vec![tool("f", parameters)], must_call: true, ..conversation() }
}

#[test]
fn an_xml_string_loses_its_quotation_marks_only_where_the_grammar_wrote_them() {
    let (family, tokenizer) = (&FAMILIES[1], FAMILIES[1].tokenizer());
    let reply = "</think><tool_call><function=f><parameter=a>\n\"use strict\"\n</parameter></function></tool_call>";
    for (own, is_json_when_forced) in [
        (json!({"type": "string"}), false),
        (json!({"type": "string", "pattern": "(?<=b)a+$"}), false),
        (json!({"type": "string", "minLength": 1}), true),
        (json!({"type": ["string", "null"]}), false),
        (json!({"anyOf": [{"type": "string"}, {"type": "null"}]}), false),
    ] {
        for must_call in [false, true] {
            let conversation = Conversation { must_call, ..forcing(json!({"properties": {"a": own}})) };
            let value = if must_call && is_json_when_forced { "use strict" } else { "\"use strict\"" };
            let pieces = parse(family.prompt(&tokenizer, &conversation).parser, characters(reply));
            assert_eq!(pieces[1], Piece::Arguments(format!("{{\"a\": {}}}", json!(value))), "{own} {must_call}");
        }
    }
}

#[test]
fn a_schema_that_cannot_be_enforced_loosens_its_own_tool_unless_that_is_strict() {
    for family in &FAMILIES {
        let tokenizer = family.tokenizer();
        let preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant";
        let call = ["One moment.\n\n", "One moment.\n", preamble, "One moment."]
            .into_iter()
            .fold(family.reply.to_owned(), |reply, text| reply.replace(text, ""));
        for own in [
            json!({"type": "string", "pattern": "(?<=b)a+$"}),
            json!({"type": "array", "uniqueItems": true}),
            json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}),
        ] {
            let mut conversation = Conversation { must_call: true, ..conversation() };
            conversation.tools.push(tool("odd", json!({"properties": {"a": own}})));
            let prompt = family.prompt(&tokenizer, &conversation);
            assert!(!follows(&prompt, &tokenizer, &call.replace("tide", "odd")), "{own} {call}");
            assert!(follows(&prompt, &tokenizer, &call) && !follows(&prompt, &tokenizer, &call.replace("2.5", "3")));
            conversation.tools[2].strict = true;
            let refused = ChatTemplate::new(family.template, &tokenizer).unwrap().prompt(&tokenizer, &conversation);
            assert!(refused.unwrap_err().to_string().contains("the strict tool odd"), "{own}");
        }
    }
}

#[test]
fn parameters_may_ask_for_keys_that_their_properties_lack() {
    let (family, tokenizer) = (&FAMILIES[0], FAMILIES[0].tokenizer());
    let part = json!({"properties": {"a": {"type": "integer"}}, "required": ["a"]});
    for mut parameters in [
        json!({"required": ["a"]}),
        json!({"allOf": [part]}),
        json!({"anyOf": [part]}),
        json!({"$ref": "#/$defs/part", "$defs": {"part": part}}),
    ] {
        parameters["properties"] = json!({});
        let mut conversation = forcing(parameters.clone());
        conversation.tools[0].strict = true;
        let prompt = family.prompt(&tokenizer, &conversation);
        let call = |json| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {json}}}\n</tool_call>");
        assert!(follows(&prompt, &tokenizer, &call("{\"a\": 1}")), "{parameters}");
        assert!(!follows(&prompt, &tokenizer, &call("{}")), "{parameters}");
    }
}

#[test]
fn a_call_that_is_cut_short_is_neither_text_nor_complete() {
    let calls = [
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}",
        "</think><tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>",
        "<|tool_call>call:f{a:1}",
    ];
    for (family, call) in FAMILIES.iter().zip(calls) {
        let (tokenizer, opened) = (family.tokenizer(), call.find("call>").unwrap() + "call>".len());
        for must_call in [false, true] {
            let conversation = Conversation { must_call, one_call: true, ..forcing(json!({})) };
            let parser = family.prompt(&tokenizer, &conversation).parser;
            for end in if must_call { call.find("><").map_or(0, |at| at + 1) } else { opened }..call.len() {
                let mut parser = parser.clone();
                for piece in [parser.push(&call[..end]), parser.cut_short()].concat() {
                    let is_open = matches!(&piece, Piece::Arguments(json) if !json.contains('}'));
                    assert!(is_open || piece == Piece::Call("f".into()), "{piece:?} from {}", &call[..end]);
                }
            }
        }
    }
    let unclosed = parse(FAMILIES[1].parser(), [calls[1].trim_end_matches("</function>")]);
    assert_eq!(unclosed[1], Piece::Arguments("{\"a\": 1}".into()));
}
