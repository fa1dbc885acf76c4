//! Text that a template has no place for. A placeholder goes through the template, and is replaced in the prompt.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use crate::chat::ChatFormat;
use crate::chat::notation::{Notation, marks};

/// What starts and ends a placeholder. No filter escapes it, and no text has it: it never leaves this process.
static BRACKET: LazyLock<String> = LazyLock::new(|| format!("x{:016x}x", RandomState::new().hash_one(0)));

/// The texts that go before calls.
#[derive(Default)]
pub(crate) struct Splices(pub Vec<String>);

impl Splices {
    /// A placeholder that a template takes for a text, and that leaves nothing in the prompt.
    pub fn nothing() -> String {
        BRACKET.repeat(2)
    }

    /// A placeholder for the instructions' example of a call, whose marks are to be control tokens.
    pub fn how_to_call() -> String {
        format!("{0}how{0}", *BRACKET)
    }

    /// The name to give a call, so that `text` comes before it, where the model wrote it.
    pub fn before_call(&mut self, text: String, name: &str) -> String {
        self.0.push(text);
        format!("{0}{1}{0}{name}", *BRACKET, self.0.len() - 1)
    }

    /// The rendered `prompt` with each text in its place, and without placeholders.
    pub fn apply(&self, prompt: String, chat_format: ChatFormat) -> String {
        if !prompt.contains(&*BRACKET) {
            return prompt;
        }
        let prompt = prompt.replace(&Self::how_to_call(), &chat_format.how_to_call());
        let Notation { section, recipient, call, function, separator, reasoning, .. } = *chat_format.notation;
        let opens = [section.open, call.open, function.open];
        let opener = opens.into_iter().find(|open| !open.is_empty()).unwrap_or_default().trim();
        let opener = recipient.map_or(opener, |recipient| recipient.open);
        // Where a call is a message of its own, the text is one too.
        let around = match recipient.and(reasoning).zip(separator) {
            Some((reasoning, separator)) => marks(reasoning.answer.open, separator),
            None => marks("", if matches!(separator, None | Some("\n")) { "\n" } else { "" }),
        };
        let mut unplaced: Vec<Option<&str>> = self.0.iter().map(|text| Some(text.trim())).collect();
        let mut spliced = String::new();
        let mut pieces = prompt.split(&*BRACKET);
        while let Some(piece) = pieces.next() {
            // A result may repeat the name of its call, so only the first of a number counts.
            let text = pieces.next().and_then(|number| unplaced.get_mut(number.parse::<usize>().ok()?)?.take());
            let (before, call) = piece.split_at(text.and_then(|_| piece.rfind(opener)).unwrap_or(piece.len()));
            spliced += before;
            spliced.extend(text.into_iter().flat_map(|text| [around.open, text, around.close]));
            spliced += call;
        }
        spliced
    }
}
