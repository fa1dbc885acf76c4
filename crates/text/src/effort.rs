//! Fits a request's `reasoning_effort` and `enable_thinking` to what its template knows.

use serde_json::{Map, Value, json};

use crate::jinja::is_quoted;

/// The words that APIs have for an effort, from the least. They only give the order.
const SCALE: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// The efforts that a model is trained on if its template prints any word that it gets, as gpt-oss's does.
const USUAL: [&str; 3] = ["low", "medium", "high"];
const NONSENSE: &str = "nonsensical";
const EFFORT: &str = "reasoning_effort";
const SWITCH: &str = "enable_thinking";

/// What a template does with efforts, as rendering it shows.
pub(crate) struct Efforts {
    /// The indices in [`SCALE`] of the efforts that the template knows.
    known: Vec<usize>,
    /// The template takes any other word for its default, which then counts as below the efforts that it knows.
    ignores_others: bool,
    /// The template refuses to turn reasoning off.
    always_reasons: bool,
}

impl Efforts {
    /// `render` gives the prompt of a short conversation with these variables, unless the template fails.
    pub fn of(source: &str, render: impl Fn(Value) -> Option<String>) -> Self {
        let with_effort = |word: &str| render(json!({SWITCH: true, EFFORT: word}));
        let nonsense = with_effort(NONSENSE);
        let prints_any = nonsense.as_ref().is_some_and(|prompt| prompt.contains(NONSENSE));
        let knows = |word: &str| match prints_any {
            true => USUAL.contains(&word) || is_quoted(source, word),
            false => with_effort(word).is_some_and(|prompt| Some(prompt) != nonsense),
        };
        Self {
            known: (0..SCALE.len()).filter(|&index| source.contains(EFFORT) && knows(SCALE[index])).collect(),
            ignores_others: nonsense.is_some() && !prints_any,
            always_reasons: render(json!({SWITCH: false})).is_none() && render(json!({})).is_some(),
        }
    }

    /// A model that `must_reason` gets its least effort when it is told not to.
    pub fn fit(&self, source: &str, variables: &mut Map<String, Value>, must_reason: bool) {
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
        match fitted {
            Some(word) => variables.insert(EFFORT.into(), word),
            None => variables.shift_remove(EFFORT),
        };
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
