//! Each family under its real template: how it is prompted, and how its calls are parsed and enforced.

use std::fs;
use std::sync::LazyLock;

use outcore_text::{ChatTemplate, Conversation, Message, Piece, Prompt, Tokenizer, Tool, ToolCall};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng, TestRunner};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::reading::{Reply, characters, follows};

pub struct Family {
    /// Its file among llama.cpp's.
    template: &'static str,
    /// The marks that are control tokens in its vocabulary, parted by spaces.
    controls: &'static str,
    /// What a reply has around its reasoning, if it reasons.
    reasoning: [&'static str; 2],
    /// A call of `NAME` with `ARGUMENTS`, as the model writes it.
    call: &'static str,
    arguments: fn(&Value) -> String,
}

/// With the spaces that Python puts after commas and colons.
fn spaced_json(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spaced_json).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let entries = fields.iter().map(|(key, value)| format!("{}: {}", json!(key), spaced_json(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

fn elements(arguments: &Value) -> String {
    let element = |(key, value): (&String, &Value)| {
        format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().map_or(spaced_json(value), String::from))
    };
    arguments.as_object().unwrap().iter().map(element).collect()
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let mut entries: Vec<_> = fields.iter().map(|(key, value)| format!("{key}:{}", gemma(value))).collect();
            entries.sort();
            format!("{{{}}}", entries.join(","))
        }
        other => other.to_string(),
    }
}

pub const HERMES: Family = Family {
    template: "Qwen-Qwen3-0.6B",
    controls: "",
    reasoning: ["<think>\n", "\n</think>\n\n"],
    call: "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>",
    arguments: spaced_json,
};
pub const QWEN_XML: Family = Family {
    template: "Qwen3.5-4B",
    controls: "",
    reasoning: ["", "\n</think>\n\n"],
    call: "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    arguments: elements,
};
pub const QWEN_CODER: Family = Family { template: "Qwen3-Coder", reasoning: ["", ""], ..QWEN_XML };
pub const HARMONY: Family = Family {
    template: "openai-gpt-oss-120b",
    controls: "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|return|> <|call|>",
    reasoning: ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"],
    call: "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    arguments: spaced_json,
};
pub const GEMMA: Family = Family {
    template: "google-gemma-4-31B-it",
    controls: "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
    reasoning: ["<|channel>thought\n", "<channel|>"],
    call: "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    arguments: gemma,
};
pub const LLAMA: Family = Family {
    template: "meta-llama-Llama-3.1-8B-Instruct",
    controls: "<|python_tag|>",
    reasoning: ["", ""],
    call: "{\"name\": \"NAME\", \"parameters\": ARGUMENTS}",
    arguments: spaced_json,
};
pub const MINISTRAL: Family = Family {
    template: "mistralai-Ministral-3-14B-Reasoning-2512",
    controls: "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    reasoning: ["[THINK]", "[/THINK]"],
    call: "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    arguments: spaced_json,
};
const MISTRAL_SMALL: Family = Family {
    template: "Mistral-Small-3.2-24B-Instruct-2506",
    reasoning: ["", ""],
    call: "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]ARGUMENTS",
    ..MINISTRAL
};
pub const NEMO: Family = Family {
    template: "mistralai-Mistral-Nemo-Instruct-2407",
    call: "[TOOL_CALLS][{\"name\": \"NAME\", \"arguments\": ARGUMENTS, \"id\": \"a1b2c3d4e\"}]",
    ..MISTRAL_SMALL
};
pub const GRANITE_3: Family = Family {
    template: "ibm-granite-granite-3.3-2B-Instruct",
    controls: "<|tool_call|>",
    reasoning: ["<think>", "</think>"],
    call: "<|tool_call|>[{\"name\": \"NAME\", \"arguments\": ARGUMENTS}]",
    arguments: spaced_json,
};
pub const R1: Family = Family {
    template: "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    controls: "",
    reasoning: ["", "\n</think>\n\n"],
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```\
        <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    arguments: spaced_json,
};
const FAMILIES: [&Family; 11] =
    [&HERMES, &QWEN_XML, &QWEN_CODER, &HARMONY, &GEMMA, &LLAMA, &MINISTRAL, &MISTRAL_SMALL, &NEMO, &GRANITE_3, &R1];

/// A family's template and tokenizer, ready to use.
pub struct Model {
    template: ChatTemplate,
    pub tokenizer: Tokenizer,
}

impl Model {
    pub fn prompt(&self, conversation: &Conversation) -> Prompt {
        self.template.prompt(&self.tokenizer, conversation).unwrap()
    }

    pub fn allows(&self, conversation: &Conversation, reply: &str) -> bool {
        follows(&self.prompt(conversation), &self.tokenizer, reply)
    }

    /// Streamed and whole, which must agree.
    pub fn read(&self, conversation: &Conversation, reply: &str) -> Reply {
        let parser = self.prompt(conversation).parser;
        let whole = Reply::read(parser.clone(), [reply], false);
        assert_eq!(Reply::read(parser, characters(reply), false), whole, "{reply}");
        whole
    }
}

impl Family {
    pub fn model(&self) -> Model {
        let fixture = Fixture::family("qwen35");
        let size = load(fixture.folder()).unwrap().vocabulary_size();
        let control = |(id, mark): (usize, &str)| {
            json!({"id": id, "content": mark, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
        };
        let controls = (size..).zip(self.controls.split_whitespace()).map(control);
        fixture.edit("tokenizer.json", |json| json["added_tokens"].as_array_mut().unwrap().extend(controls));
        fixture.edit("tokenizer_config.json", |json| json["bos_token"] = "<|endoftext|>".into());
        self.model_with(load(fixture.folder()).unwrap())
    }

    fn model_with(&self, tokenizer: Tokenizer) -> Model {
        let path = oracle("OUTCORE_TEST_LLAMA_SOURCE").join(format!("models/templates/{}.jinja", self.template));
        Model { template: ChatTemplate::new(&fs::read_to_string(path).unwrap(), &tokenizer).unwrap(), tokenizer }
    }

    pub fn call(&self, name: &str, arguments: &Value) -> String {
        self.call.replace("NAME", name).replace("ARGUMENTS", &(self.arguments)(arguments))
    }

    fn reasons(&self) -> bool {
        !self.reasoning[1].is_empty()
    }

    /// A reply that has `rest` after any reasoning.
    fn reply(&self, rest: &str) -> String {
        let [open, close] = self.reasoning;
        format!("{open}{}{close}{rest}", if self.reasons() { "Hm." } else { "" })
    }

    fn answer(&self, text: &str) -> String {
        self.reply(&format!(
            "{}{text}",
            if self.template == HARMONY.template { "<|channel|>final<|message|>" } else { "" }
        ))
    }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    let function = json!({"name": name, "description": "Tells.", "parameters": parameters});
    Tool { function: function.as_object().unwrap().clone(), strict: false, allowed: true }
}

pub fn offering(tools: Vec<Tool>) -> Conversation {
    let variables = json!({"enable_thinking": true}).as_object().unwrap().clone();
    Conversation { messages: vec![Message::new("user", "hi")], tools, variables, ..Conversation::default() }
}

pub fn conversation() -> Conversation {
    let stop = json!({"type": "object", "properties": {"at": {"enum": ["dawn", "12"]}}, "required": ["at"]});
    let properties = json!({
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
        "port": {"$ref": "#/$defs/name"},
        "stops": {"type": "array", "items": stop, "maxItems": 2},
    });
    let definitions = json!({"name": {"type": "string"}});
    let tide = json!({"type": "object", "properties": properties, "required": ["days"], "$defs": definitions});
    let patch = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    offering(vec![tool("tide", tide), tool("patch", patch)])
}

static ARGUMENTS: LazyLock<Value> = LazyLock::new(|| json!({"days": 2, "port": "75001", "stops": [{"at": "12"}]}));

#[test]
fn each_family_reasons_and_calls_in_its_own_notation() {
    for family in FAMILIES {
        let found = family.model().read(&conversation(), &family.reply(&family.call("tide", &ARGUMENTS)));
        assert_eq!(found.calls(), json!([["tide", *ARGUMENTS]]), "{}", family.template);
        assert_eq!([found.reasoning, found.text], [if family.reasons() { "Hm." } else { "" }, ""]);
    }
}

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
    for family in [&HERMES, &QWEN_XML, &GEMMA, &MINISTRAL] {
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
    for family in [&HERMES, &QWEN_XML, &GEMMA] {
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

#[test]
fn a_long_string_with_marks_in_it_comes_through_exactly() {
    let lines = "*** Update File: a.xml\n@@\n <tool_call>\n <function=f>\n <parameter=input>\n-a\n </parameter>\n \
        </function>\n </tool_call>\n+</parameter>\n+</think> [TOOL_CALLS ```json\n\
        +\t\"\\n\" \\ 'é' \u{1f30a} }}\r\n\n";
    let arguments = json!({"input": format!("\n  {}", lines.repeat(4))});
    for family in FAMILIES {
        let model = family.model();
        let reply = family.reply(&family.call("patch", &arguments));
        for must_call in [false, true] {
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
    for family in FAMILIES.into_iter().filter(|family| family.reasons() && family.template != HARMONY.template) {
        let model = family.model();
        let read =
            |arguments| model.read(&strict, &format!("{}Hm.{}", family.reasoning[0], family.call("tide", arguments)));
        assert_eq!(read(&ARGUMENTS).calls(), json!([["tide", *ARGUMENTS]]), "{}", family.template);
        invalid.iter().for_each(|arguments| assert_eq!(read(arguments).calls(), json!([]), "{arguments}"));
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

#[test]
fn a_whole_call_that_ends_the_reply_inside_reasoning_is_a_call_and_a_mention_is_none() {
    for family in FAMILIES.into_iter().filter(|family| family.reasons() && family.template != HARMONY.template) {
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
            cases: 4 * ProptestConfig::default().cases,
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

/// A cost that grew with the square of a reply's length would take minutes here.
#[test]
fn a_reply_of_half_a_megabyte_is_parsed_like_a_short_one() {
    for family in [&HERMES, &QWEN_XML, &HARMONY, &GEMMA] {
        let parser = family.model().prompt(&conversation()).parser;
        let call = family.call("patch", &json!({"input": "@"}));
        let (head, tail) = call.split_once('@').unwrap();
        let long = |unit: &str| unit.repeat((1 << 19) / unit.len());
        for (reply, calls) in [
            (family.reply(&format!("{head}{}{tail}", long("a "))), 1),
            (family.reply(&format!("{}{call}", long(" "))), 1),
            (format!("{}{}", family.reasoning[0], long(&format!("{head}\n"))), 0),
        ] {
            let whole = Reply::read(parser.clone(), [&*reply], false);
            let chunks = reply.as_bytes().chunks(4).map(|chunk| str::from_utf8(chunk).unwrap());
            assert!(Reply::read(parser.clone(), chunks, false) == whole);
            assert!(whole.calls().as_array().unwrap().len() >= calls, "{}", family.template);
        }
    }
}
