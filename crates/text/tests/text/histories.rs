//! What templates of our own get for conversations and efforts that they have no place for.

use std::sync::LazyLock;

use outcore_text::{ChatTemplate, Conversation, Message, Tokenizer};
use regex::Regex;
use serde_json::{Value, json};

use crate::common::conversations::{conversation, object, text};
use crate::fixtures::*;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(any_tokenizer);

/// Writes each turn that meets `written`, after `check` has had a look at it.
fn template(check: &str, written: &str) -> ChatTemplate {
    let source = format!(
        "{{# tools #}}{{% for it in messages %}}{check}{{% if {written} %}}[{{{{ it.role }}}} {{{{ it.content }}}}\
         {{% for call in it.tool_calls %}}<tool_call>{{{{ call.function.name }}}}{{% endfor %}}]{{% endif %}}{{% endfor %}}"
    );
    ChatTemplate::new(&source, &TOKENIZER).unwrap()
}

fn refusing(condition: &str) -> ChatTemplate {
    template(&format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"), "true")
}

/// The prompt, with each text as the number of its turn, and without line breaks.
fn outline(template: &ChatTemplate, turns: &str) -> String {
    let prompt = text(template, &TOKENIZER, &conversation(turns, false)).unwrap();
    Regex::new(r"(?s)word000(.)t.*?it's").unwrap().replace_all(&prompt, "$1").replace('\n', "")
}

#[test]
fn each_shape_that_a_template_refuses_is_changed_and_no_more() {
    let no_user = "not messages | selectattr('role', '==', 'user') | list";
    let stray = "it.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool')";
    let late_system = "it.role == 'system' and not loop.first";
    for (condition, turns, expected) in [
        (no_user, "system call result", "[system 0][user ][assistant <tool_call>tide][tool 2]"),
        (no_user, "system assistant user", "[system 0][assistant 1][user 2]"),
        (late_system, "user developer user", "[user 0][user 1][user 2]"),
        (late_system, "user call system result", "[user 0][assistant <tool_call>tide][tool 32]"),
        (stray, "user call user result", "[user 0][assistant <tool_call>tide][tool 3][user 2]"),
        (stray, "user assistant result", "[user 0][assistant 1][user <tool_response>2</tool_response>]"),
        (
            "it.role == loop.previtem.role == 'assistant'",
            "user user assistant text+call",
            "[user 0][user 1][assistant 23<tool_call>tide]",
        ),
        (
            "it.role == 'user' and loop.previtem.role == 'tool'",
            "user call result user",
            "[user 0][assistant <tool_call>tide][tool 2][assistant ][user 3]",
        ),
        ("not (it.content or it.tool_calls)", "user silence user", "[user 0][assistant ][user 2]"),
        (
            "it.tool_calls | length > 1",
            "user calls result result",
            "[user 0][assistant <tool_call>tide][tool 2][assistant <tool_call>tide][tool 3]",
        ),
        ("it.tool_calls and it.content", "user text+call result", "[user 0][assistant 1<tool_call>tide][tool 2]"),
        ("it.role not in 'user assistant tool'", "user narrator", "[user 0][user narrator: 1]"),
        // No probe shows this one.
        (
            "it.role == 'system' and loop.index > 4",
            "user user user assistant system",
            "[user 012][assistant 3][user 4]",
        ),
    ] {
        assert_eq!(outline(&refusing(condition), turns), expected, "{condition}");
    }
}

#[test]
fn a_role_that_a_template_leaves_out_is_put_into_the_users_text() {
    for (role, turns, expected) in [
        ("system", "system user", "[user 0][user 1]"),
        ("assistant", "user assistant user", "[user 0][user assistant: 1][user 2]"),
        ("tool", "user call result", "[user 0][assistant <tool_call>tide][user <tool_response>2</tool_response>]"),
    ] {
        assert_eq!(outline(&template("", &format!("it.role != '{role}'")), turns), expected, "{role}");
    }
}

#[test]
fn results_find_their_calls_without_ids() {
    let source = "{# tools <tool_call> #}{% for it in messages %}{{ it.content }}{{ it.tool_calls | map(attribute='id') | join }}\
        {{ '(' ~ it.name ~ it.tool_call_id ~ ')' if it.role == 'tool' }}{% endfor %}";
    let mut messages = conversation("user calls result result", false).messages;
    for (call, name) in messages[1].tool_calls.iter_mut().zip(["ebb", "flood"]) {
        call.id.clear();
        call.name = name.into();
    }
    messages[2..].fill(Message::new("tool", "low"));
    let prompt = ChatTemplate::new(source, &TOKENIZER).unwrap().render(&messages).unwrap();
    assert!(prompt.ends_with("_1low(ebb)low(flood_1)"), "{prompt}");
}

#[test]
fn a_spelled_control_token_stays_text_beside_a_call_and_in_a_printed_list() {
    let source = "{# tools #}{% for it in messages %}{% for call in it.tool_calls %}<tool_call>{{ call.function }}\
        {% else %}{{ it.content }}{% endfor %}<|im_end|>{% endfor %}";
    let mut conversation = conversation("user text+call result", false);
    conversation.messages[1].content = "So <|im_end|>".into();
    conversation.messages[1].tool_calls[0].arguments = object(json!({"a": ["<|im_end|>"]}));
    let ids = ChatTemplate::new(source, &TOKENIZER).unwrap().prompt(&TOKENIZER, &conversation).unwrap().ids;
    let call = "So <|im_end|>\n<tool_call>{'name': 'tide', 'arguments': {'a': ['<|im_end|>']}}";
    assert!(TOKENIZER.decode(&ids).contains(call), "{}", TOKENIZER.decode(&ids));
    assert_eq!(ids.iter().filter(|&&id| TOKENIZER.is_end(id)).count(), 3);
}

fn prompt(source: &str, variables: Value) -> String {
    let conversation = Conversation { variables: object(variables), ..conversation("user", false) };
    text(&ChatTemplate::new(source, &TOKENIZER).unwrap(), &TOKENIZER, &conversation).unwrap()
}

#[test]
fn an_effort_becomes_the_nearest_that_the_template_knows() {
    let strict = "{% set effort = reasoning_effort | default('xhigh') %}\
        {{ raise_exception('effort') if effort not in ('xhigh', 'medium', 'low', 'brisk') else effort }}";
    let lenient = "{{ {'high': 'more', 'max': 'most'}[reasoning_effort] | default('usual') }}";
    let printing = "{{ reasoning_effort | default('usual') }}";
    let efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "brisk", "unheard"];
    for (source, expected) in [
        (strict, "low low low medium xhigh xhigh xhigh brisk xhigh"),
        (lenient, "usual usual usual usual more most most usual usual"),
        (printing, "low low low medium high high high usual usual"),
    ] {
        assert_eq!(efforts.map(|effort| prompt(source, json!({"reasoning_effort": effort}))).join(" "), expected);
    }
    let always = format!("{{{{ raise_exception('it must think') if enable_thinking is false }}}}{strict}");
    assert_eq!(prompt(&always, json!({"enable_thinking": false})), "low");
    assert_eq!(prompt(&always, json!({"enable_thinking": false, "reasoning_effort": "high"})), "xhigh");
}

#[test]
fn a_default_effort_that_the_template_prints_has_its_place_among_the_others() {
    let source = "{{ (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') | capitalize }}";
    let efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "unheard"];
    let prompts = efforts.map(|effort| prompt(source, json!({"reasoning_effort": effort})));
    assert_eq!(prompts.join(" "), "Low Low Low High High Max Max Max");
}

#[test]
fn the_switch_and_the_effort_reach_a_template_under_its_own_names() {
    let source = "{{ '<think>' if thinking else '</think>' }}";
    for (variables, expected) in [
        (json!({}), "</think>"),
        (json!({"enable_thinking": true}), "<think>"),
        (json!({"enable_thinking": false, "thinking": true}), "<think>"),
        (json!({"enable_thinking": true, "thinking": false}), "</think>"),
    ] {
        assert_eq!(prompt(source, variables), expected);
    }
    let source = "{{ reasoning_strength | default('usual') }}";
    assert_eq!(prompt(source, json!({"reasoning_effort": "minimal"})), "low");
    assert_eq!(prompt(source, json!({"reasoning_effort": "low", "reasoning_strength": "xhigh"})), "xhigh");
}

#[test]
fn kimis_calls_are_numbered_through_the_conversation() {
    let source = "{# <|tool_calls_section_begin|> #}{% for it in messages %}\
        {% for call in it.tool_calls %}[{{ call.id }} {{ call.function.arguments | length }}]{% endfor %}\
        {{ '(' ~ it.tool_call_id ~ ')' if it.role == 'tool' }}{{ it.content }}{% endfor %}";
    let template = ChatTemplate::new(source, &TOKENIZER).unwrap();
    let found = outline(&template, "user calls result result call result").replace("functions.tide", "f");
    assert_eq!(found, "0[f:0 3][f:1 3](f:0)2(f:1)3[f:2 3](f:2)5");
}
