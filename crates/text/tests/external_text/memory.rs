//! The heap that grammars and templates take, against what they promise.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use outcore_text::{ChatTemplate, Conversation, Grammar, Message, Tokenizer, Tool};
use serde_json::{Map, Value, json};

use crate::common::conversations::conversation;
use crate::fixtures::*;
use crate::real_templates::templates;
use crate::schemas::{GENERATED, explosive, optional_properties, spaced};

thread_local! {
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

/// Counts each thread's heap, with the header and the rounding that malloc adds to a block.
struct Counting;

fn count(size: usize, sign: isize) {
    LIVE.set(LIVE.get() + sign * (size + 8).next_multiple_of(16).max(32) as isize);
    PEAK.set(PEAK.get().max(LIVE.get()));
}

#[allow(unsafe_code)]
// SAFETY: Each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 1);
        // SAFETY: The caller has promised the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout.size(), -1);
        // SAFETY: The caller has promised the same.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout.size(), -1);
        count(size, 1);
        // SAFETY: The caller has promised the same.
        unsafe { System.realloc(block, layout, size) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Measured<T> {
    result: T,
    peak: usize,
    kept: usize,
}

fn measure<T>(work: impl FnOnce() -> T) -> Measured<T> {
    let before = LIVE.get();
    PEAK.set(before);
    let result = work();
    Measured { result, peak: (PEAK.get() - before) as usize, kept: (LIVE.get() - before).max(0) as usize }
}

/// With its table of tokens built, which all grammars share.
fn tokenizer() -> Tokenizer {
    let tokenizer = load(&real_folder(SMOLLM2)).unwrap();
    Grammar::json(&tokenizer, &json!({})).unwrap();
    tokenizer
}

/// Masks each token of the answer, and compares what that and the compiling took with the grammar's own figures.
fn check(tokenizer: &Tokenizer, name: &str, compiled: Measured<Grammar>, schema_len: usize, answer: &str) {
    let grammar = compiled.result;
    let ids = tokenizer.encode(answer).unwrap();
    let mut logits = vec![0.0; tokenizer.vocabulary_size()];
    let answered = measure(|| {
        let mut constraint = grammar.start();
        for &id in &ids {
            constraint.mask(&mut logits).and_then(|()| constraint.accept(&[id])).expect(name);
        }
    });
    let taken = [compiled.peak, compiled.kept, answered.peak];
    let bounds = [Grammar::compile_bytes(schema_len), grammar.shared_bytes(), grammar.answer_bytes(ids.len())];
    assert!(taken.iter().zip(&bounds).all(|(taken, bound)| taken <= bound), "{name}: {taken:?} for {bounds:?}");
}

fn check_schema(tokenizer: &Tokenizer, name: &str, schema: &Value, answer: &Value) {
    let compiled = measure(|| Grammar::json(tokenizer, schema).expect(name));
    check(tokenizer, name, compiled, Grammar::schema_len(schema), &spaced(answer));
}

fn required_properties(count: usize, own: impl Fn(usize) -> Value) -> Value {
    let properties: Map<_, _> = (0..count).map(|at| (format!("field_{at}"), own(at))).collect();
    json!({"type": "object", "required": Vec::from_iter(properties.keys()), "properties": properties})
}

fn fields(places: impl Iterator<Item = usize>, value: Value) -> Value {
    places.map(|at| (format!("field_{at}"), value.clone())).collect()
}

#[test]
fn a_grammar_and_its_answer_stay_within_their_bytes() {
    let tokenizer = tokenizer();
    let prose = |sentences: usize| json!("The tide turns at noon, and the café closes.\n".repeat(sentences));
    let integer = |at: usize| json!({"type": "integer", "minimum": -9007199254740991i64, "maximum": 9007199254740991 - at as i64});
    let words: Vec<String> = (0..3000).map(|at| format!("{:x}-word", at * 7919)).collect();
    let options: Vec<_> =
        (0..200).map(|at| required_properties(3, |_| json!({"const": format!("kind {at}")}))).collect();
    let cases = [
        ("any", json!({}), json!(vec![json!({"a": [1, null, "b"]}); 300])),
        ("text", json!({"type": "string"}), prose(300)),
        ("counted text", json!({"type": "string", "maxLength": 20_000}), prose(100)),
        ("short text", json!({"type": "string", "maxLength": 100}), prose(2)),
        ("counted list", json!({"type": "array", "maxItems": 30_000}), json!(vec![1; 1000])),
        ("letters", json!({"type": "string", "pattern": r"^[\p{L} ]{1,200}$"}), json!("café ".repeat(30))),
        ("window", json!({"type": "string", "pattern": "e.{12}$"}), json!("the tide turns at seven, else later on")),
        ("some optional", optional_properties(100), fields(0..100, json!("a"))),
        ("optional", optional_properties(1000), fields(0..8, json!("a"))),
        ("required", required_properties(500, |_| json!({"type": "boolean"})), fields(0..500, json!(true))),
        ("integers", required_properties(100, |_| integer(0)), fields(0..100, json!(1234))),
        ("ranges", required_properties(100, integer), fields(0..100, json!(1234))),
        (
            "uris",
            required_properties(30, |at| json!({"type": "string", "format": "uri", "maxLength": 2083 - at / 10})),
            fields(0..30, json!("https://example.org/a/b?c=d")),
        ),
        ("enum", json!({"items": {"enum": words}}), json!(words[..100])),
        ("union", json!({"oneOf": options}), fields(0..3, json!("kind 150"))),
    ];
    for (name, schema, answer) in &cases {
        check_schema(&tokenizer, name, schema, answer);
    }
    for line in GENERATED.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        check_schema(&tokenizer, case["type"].as_str().unwrap(), &case["schema"], &case["valid"]);
    }
}

#[test]
fn the_grammar_of_an_agents_tools_fits_a_small_server() {
    let tokenizer = tokenizer();
    let kinds = [json!({"type": "string"}), json!({"type": "integer", "minimum": 0}), json!({"type": "array"})];
    let tool = |number: usize| {
        let properties: Map<_, _> = (0..5).map(|at| (format!("key_{number}_{at}"), kinds[at % 3].clone())).collect();
        let parameters = json!({"type": "object", "properties": properties});
        let function =
            json!({"name": format!("tool_{number}"), "description": "Long. ".repeat(300), "parameters": parameters});
        Tool { function: function.as_object().unwrap().clone(), strict: true, allowed: true }
    };
    let messages = vec![Message::new("user", "hi")];
    let conversation =
        Conversation { messages, tools: (0..40).map(tool).collect(), must_call: true, ..Default::default() };
    for (source, answer) in [
        ("tools <tool_call>", "<tool_call>\n{\"name\": \"tool_7\", \"arguments\": {\"key_7_1\": 3}}\n</tool_call>"),
        ("tools <tool_call> <function=", "<tool_call>\n<function=tool_7>\n<parameter=key_7_0>\nhi\n</parameter>\n"),
    ] {
        let source = format!("{{# {source} #}}{{{{ messages | length }}}}");
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        template.render(&conversation.messages).unwrap();
        let compiled = measure(|| template.prompt(&tokenizer, &conversation).unwrap().grammar.unwrap());
        let held_bytes = compiled.result.shared_bytes() + compiled.result.answer_bytes(256);
        assert!(held_bytes < 6 << 20 && Grammar::compile_bytes(conversation.schema_len()) < 10 << 20);
        check(&tokenizer, &source, compiled, conversation.schema_len(), answer);
    }
}

#[test]
fn a_refusal_stays_within_the_bytes_for_compiling() {
    let tokenizer = tokenizer();
    for (schema, cause) in explosive() {
        let refused = measure(|| Grammar::json(&tokenizer, &schema).is_err());
        let bound = Grammar::compile_bytes(Grammar::schema_len(&schema));
        assert!(refused.result && refused.peak <= bound, "{cause}: {} bytes, for {bound}", refused.peak);
    }
}

#[test]
fn a_template_that_grows_without_end_is_stopped_early() {
    let tokenizer = tokenizer();
    let repeat = |body: &str| {
        format!("{{% for a in range(9999) %}}{{% for b in range(99) %}}{body}{{% endfor %}}{{% endfor %}}")
    };
    let line = "a".repeat(500);
    for body in [
        repeat("{% set it.text = it.text + it.text %}"),
        repeat("{% set it.text = it.text ~ it.text %}"),
        repeat("{% set it.text = it.text | replace('a', it.text) %}"),
        repeat("{% set it.text = it.text.join(it.text) %}"),
        repeat("{% set it.text = [it.text, it.text] | tojson %}"),
        repeat("{% set it.list = it.list + it.list %}"),
        repeat("{% set it.list = it.list + [it.text * 50000] %}"),
        repeat("{% set it.list = [it.list, it.list] %}{{ it.list | string | length }}"),
        repeat(&line),
        format!("{{% set kept %}}{}{{% endset %}}", repeat(&line)),
        "{{ it.text * 99999999 }}".into(),
        "{{ it.text | indent(99999999, true) }}".into(),
    ] {
        let source = format!(
            "{{% if messages[0].content == 'grow' %}}{{% set it = namespace(text='aa', list=[1]) %}}{body}{{% endif %}}"
        );
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        let refused = measure(|| template.render(&[Message::new("user", "grow")]).unwrap_err().to_string());
        assert!(
            refused.result.contains("limit") && refused.peak < 5 << 20,
            "{body}: {} {}",
            refused.peak,
            refused.result
        );
    }
}

#[test]
fn real_templates_take_long_conversations_in_memory_that_is_in_proportion() {
    let tokenizer = tokenizer();
    let mut wordy = conversation("system user text+call result assistant user", true).messages;
    wordy.iter_mut().for_each(|message| message.content = "Low \"water\".\n".repeat(10_000));
    let long = conversation(&format!("user{}", " call result".repeat(1200)), true).messages;
    for (name, source) in templates() {
        let template = ChatTemplate::new(&source, &tokenizer).unwrap();
        // These two look at all later messages for each message.
        let is_quadratic = name.contains("gemma-4-31B") || name.contains("openai-gpt-oss");
        for messages in std::iter::once(&wordy).chain(is_quadratic.then_some(&long)) {
            let text: usize = messages.iter().map(|message| message.content.len()).sum();
            let rendered = measure(|| template.render(messages).expect(&name));
            assert!(
                rendered.peak < (1 << 20) + 8 * text + 6000 * messages.len(),
                "{name}: {} for {text}",
                rendered.peak
            );
        }
    }
}
