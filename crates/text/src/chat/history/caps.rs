//! A template's capabilities: which shapes of conversation it takes, as rendering small ones shows.

use serde_json::{Value, json};

/// What a template renders whole and in order. For anything else it raises an exception, or drops a message.
/// The default is turns of the user's and the assistant's that alternate, and nothing more.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TemplateCaps {
    pub system: bool,
    /// A system message when the last turn is not the user's. Mistral Nemo's template writes it only into that turn.
    pub system_before_any_turn: bool,
    pub late_system: bool,
    pub drops_assistant: bool,
    /// A role that no API has.
    pub any_role: bool,
    /// Two turns of the user's in a row, and two of the assistant's.
    pub repeated_user: bool,
    pub repeated_assistant: bool,
    /// An answer or a call before any turn of the user's.
    pub answer_first: bool,
    pub call_first: bool,
    /// No turn of the user's at all.
    pub no_user: bool,
    pub empty_answer: bool,
    pub calls: bool,
    pub parallel_calls: bool,
    pub text_beside_call: TextBesideCall,
    pub results: bool,
    /// The id of a call, both at the call and at its result.
    pub ids: bool,
    /// A result that does not follow a call.
    pub stray_results: bool,
    /// A turn of the user's after a call or a result, with no answer between.
    pub user_after_call: bool,
}

/// Where a template writes the text of a turn that has calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TextBesideCall {
    #[default]
    Kept,
    /// Gemma 4's template then closes the model's turn, and opens no other.
    AfterResults,
    Dropped,
}

impl TemplateCaps {
    /// `render` gives the prompt of these messages, unless the template fails.
    pub fn of(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let positions = |turns: &str| Probe::of(turns).positions(&render);
        let keeps = |turns: &str| positions(turns).is_some_and(|positions| positions.is_sorted());
        let system = positions("system user").is_some();
        let opens_with = |turns: &str| keeps(turns) && (!system || positions(&format!("system {turns}")).is_some());
        let results = keeps("user call result");
        // The smallest round of a call that the template takes.
        let round = if results { "call result" } else { "call" };
        Self {
            system,
            system_before_any_turn: positions("system user assistant").is_some() || !keeps("user assistant"),
            late_system: keeps("system user assistant system user"),
            drops_assistant: keeps("user user")
                && render(Probe::of("user assistant user").messages).is_some()
                && positions("user assistant user").is_none(),
            any_role: keeps("user narrator user"),
            repeated_user: keeps("user user"),
            repeated_assistant: keeps("user assistant assistant user"),
            answer_first: opens_with("assistant user"),
            call_first: opens_with(&format!("{round} assistant user")),
            no_user: (opens_with("assistant") || opens_with(round)) && (!system || keeps("system")),
            empty_answer: keeps("user silence user"),
            calls: keeps(&format!("user {round}")),
            parallel_calls: keeps("user calls"),
            text_beside_call: match positions(&format!("user text+{round}")) {
                None => TextBesideCall::Dropped,
                Some(positions) if results && positions[1] > positions[3] => TextBesideCall::AfterResults,
                Some(_) => TextBesideCall::Kept,
            },
            results,
            ids: results && shows_ids(&render),
            stray_results: keeps("user result") && keeps("user call result assistant result assistant user"),
            user_after_call: keeps(&format!("user {round} user")),
        }
    }
}

fn shows_ids(render: impl Fn(Vec<Value>) -> Option<String>) -> bool {
    let mut probe = Probe::of("user call result");
    let id = probe.word();
    probe.messages[1]["tool_calls"][0]["id"] = id.as_str().into();
    probe.messages[2]["tool_call_id"] = id.as_str().into();
    render(probe.messages).is_some_and(|prompt| prompt.matches(&id).count() > 1)
}

/// A conversation in which each text, call and result is a word of its own.
#[derive(Default)]
struct Probe {
    messages: Vec<Value>,
    words: Vec<String>,
}

impl Probe {
    /// Builds a probe from roles, and from names for the turns that are more than a role and a text.
    fn of(turns: &str) -> Self {
        let mut probe = Self::default();
        let mut last_id = String::from("unmatched");
        for turn in turns.split(' ') {
            let mut message = json!({"role": "assistant", "content": ""});
            if !matches!(turn, "call" | "calls" | "silence") {
                message["content"] = probe.word().into();
            }
            match turn {
                "silence" => {}
                "call" | "calls" | "text+call" => {
                    let ids: Vec<String> = (0..1 + usize::from(turn == "calls")).map(|_| probe.word()).collect();
                    let call =
                        |id| json!({"type": "function", "id": id, "function": {"name": id, "arguments": {"a": id}}});
                    message["tool_calls"] = ids.iter().map(call).collect();
                    last_id.clone_from(&ids[0]);
                }
                "result" => {
                    message["role"] = "tool".into();
                    message["name"] = "tide".into();
                    message["tool_call_id"] = last_id.as_str().into();
                }
                role => message["role"] = role.into(),
            }
            probe.messages.push(message);
        }
        probe
    }

    /// A new word, which has the length that Mistral's templates want of an id.
    fn word(&mut self) -> String {
        self.words.push(format!("probe{:04}", self.words.len()));
        self.words[self.words.len() - 1].clone()
    }

    /// Where each word is in the prompt, if all are.
    fn positions(self, render: impl Fn(Vec<Value>) -> Option<String>) -> Option<Vec<usize>> {
        let prompt = render(self.messages)?;
        self.words.iter().map(|word| prompt.find(word)).collect()
    }
}
