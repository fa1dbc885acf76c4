//! Fits a request's `reasoning_effort` and `enable_thinking` to what its template knows.

use serde_json::{Map, Value, json};

use crate::jinja::is_quoted;

/// The words that APIs have for an effort, from the least. They only give the order.
const SCALE: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The efforts that a model is trained on if its template prints any word that it gets, as gpt-oss's does.
const USUAL: [&str; 3] = ["low", "medium", "high"];
const NONSENSE: &str = "nonsensical";
const EFFORT: &str = "reasoning_effort";
/// Muse's name for [`EFFORT`].
const STRENGTH: &str = "reasoning_strength";
const SWITCH: &str = "enable_thinking";
/// The name that DeepSeek, Kimi and Granite have for [`SWITCH`].
const THINKING: &str = "thinking";

/// What a template does with efforts, as rendering it shows.
pub(crate) struct Efforts {
    /// The template's variable for the effort.
    effort_key: &'static str,
    /// The template has a switch named [`THINKING`].
    reads_thinking: bool,
    /// The indices in [`SCALE`] of the efforts that the template knows.
    known: Vec<usize>,
    /// The template takes any other word for a default with no name, which counts as below the efforts that it knows.
    ignores_others: bool,
    /// The template refuses to turn reasoning off.
    always_reasons: bool,
}

impl Efforts {
    /// `render` gives the prompt of a short conversation with these variables, unless the template fails.
    pub fn of(source: &str, render: impl Fn(Value) -> Option<String>) -> Self {
        let effort_key = if source.contains(STRENGTH) && !source.contains(EFFORT) { STRENGTH } else { EFFORT };
        let with_effort = |word: &str| render(json!({SWITCH: true, effort_key: word}));
        let nonsense = with_effort(NONSENSE);
        let prints_any = nonsense.as_ref().is_some_and(|prompt| prompt.contains(NONSENSE));
        // GLM-5 takes any word that it does not know for `max`, and prints that.
        let printed = nonsense.iter().flat_map(|prompt| prompt.split(|it: char| !it.is_ascii_alphabetic()));
        let is_default =
            |word: &str| is_quoted(source, word) && printed.clone().any(|it| it.eq_ignore_ascii_case(word));
        let knows = |word: &str| match prints_any {
            true => USUAL.contains(&word) || is_quoted(source, word),
            false => is_default(word) || with_effort(word).is_some_and(|prompt| Some(prompt) != nonsense),
        };
        Self {
            effort_key,
            reads_thinking: render(json!({THINKING: true})) != render(json!({THINKING: false})),
            known: (0..SCALE.len()).filter(|&index| source.contains(effort_key) && knows(SCALE[index])).collect(),
            ignores_others: nonsense.is_some() && !prints_any && !SCALE.into_iter().any(is_default),
            always_reasons: render(json!({SWITCH: false})).is_none() && render(json!({})).is_some(),
        }
    }

    /// A model that `must_reason` gets its least effort when it is told not to.
    pub fn fit(&self, source: &str, variables: &mut Map<String, Value>, must_reason: bool) {
        let given = [THINKING, SWITCH].into_iter().find_map(|key| variables.get(key)?.as_bool());
        if let Some(thinks) = given.filter(|_| self.reads_thinking) {
            variables.insert(SWITCH.into(), thinks.into());
            variables.entry(THINKING).or_insert(thinks.into());
        }
        if variables.get(SWITCH) == Some(&false.into()) && (must_reason || self.always_reasons) {
            variables.entry(EFFORT).or_insert(SCALE[0].into());
            if self.always_reasons {
                variables.shift_remove(SWITCH);
            }
        }
        let fitted = match variables.get(EFFORT) {
            Some(Value::String(word)) => self.nearest(source, word).map(Value::from),
            Some(Value::Null) | None => None,
            Some(_) => return,
        };
        variables.shift_remove(EFFORT);
        if let Some(word) = fitted {
            variables.entry(self.effort_key).or_insert(word);
        }
    }

    /// The known effort nearest to `word`, or the higher of two that are as near. `None` leaves the effort to the
    /// template.
    fn nearest<'a>(&self, source: &str, word: &'a str) -> Option<&'a str> {
        let Some(wanted) = SCALE.iter().position(|&it| it == word) else {
            return (self.ignores_others || is_quoted(source, word)).then_some(word);
        };
        // Any effort is more than none.
        let mut candidates = self.known.iter().copied().filter(|&index| index > 0 || wanted == 0).peekable();
        if self.ignores_others && candidates.peek().is_none_or(|&lowest| wanted < lowest) {
            return Some(word);
        }
        candidates.rev().min_by_key(|index| index.abs_diff(wanted)).map(|index| SCALE[index])
    }
}
