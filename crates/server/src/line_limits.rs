//! Where an editor wants a completion to end: at the end of its block of code, or of the line at which time runs out.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub(crate) struct LineLimits {
    /// A line after the first that has fewer leading spaces and tabs ends the text. So does an empty line.
    least_indent: usize,
    /// Once the answer has taken so long, the next token with a line break is its last.
    time: Option<Duration>,
    /// The white space of the last line, while that line has nothing else and is not the first.
    indent: Option<usize>,
}

/// The start of a token's text that is within the limits.
pub(crate) struct Allowed<'a> {
    pub text: &'a str,
    pub is_last: bool,
}

impl LineLimits {
    pub fn new(least_indent: usize, time: Option<Duration>) -> Self {
        Self { least_indent, time, indent: None }
    }

    /// Takes the text of the next token, which has come `elapsed` after the first.
    pub fn push<'a>(&mut self, text: &'a str, elapsed: Duration) -> Allowed<'a> {
        for (at, character) in text.char_indices() {
            self.indent = match (character, self.indent) {
                (' ' | '\t', indent) => indent.map(|indent| indent + 1),
                (_, Some(indent)) if indent < self.least_indent => return Allowed { text: &text[..at], is_last: true },
                _ => (character == '\n').then_some(0),
            };
        }
        Allowed { text, is_last: text.contains('\n') && self.time.is_some_and(|time| elapsed > time) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text that passes, where each token takes a second.
    fn passed(mut limits: LineLimits, tokens: &[&str]) -> String {
        let mut passed = String::new();
        for (seconds, token) in (0..).zip(tokens) {
            let Allowed { text, is_last } = limits.push(token, Duration::from_secs(seconds));
            passed += text;
            if is_last {
                break;
            }
        }
        passed
    }

    #[test]
    fn a_block_ends_at_the_same_place_however_its_text_is_cut() {
        for (text, expected) in [
            ("a\n  b\n\t\tc\n d\n  e", "a\n  b\n\t\tc\n "),
            ("a\n  b\n\n  c", "a\n  b\n"),
            ("\n   a b\n  \n  c\n", "\n   a b\n  \n  c\n"),
        ] {
            for first in 0..=text.len() {
                for second in first..=text.len() {
                    let tokens = [&text[..first], &text[first..second], &text[second..]];
                    assert_eq!(passed(LineLimits::new(2, None), &tokens), expected);
                    assert_eq!(passed(LineLimits::default(), &tokens), text);
                }
            }
        }
    }

    #[test]
    fn time_ends_an_answer_only_at_a_line_break() {
        let limits = LineLimits::new(0, Some(Duration::from_millis(1500)));
        assert_eq!(passed(limits, &["a", "\n", "b", "c", ";\n", "d"]), "a\nbc;\n");
    }
}
