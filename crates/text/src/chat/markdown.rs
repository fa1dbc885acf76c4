//! Follows the Markdown of a reply's text, to tell a call that lacks its opening mark from an example of one.

/// The fewest backticks that open a code block.
const FENCE_LENGTH: usize = 3;

/// The Markdown context at the end of the text so far.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MarkdownState {
    /// What the line has so far, but for `backticks`.
    line: Line,
    /// How many backticks came last. What they do depends on what follows them.
    backticks: usize,
    code: Option<Code>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    #[default]
    Blank,
    /// Only the markers of a list's item or of a quotation.
    Markers,
    Text,
}

/// A code span or a code block that is open.
#[derive(Clone, Copy, Debug)]
struct Code {
    backticks: usize,
    opened_after_text: bool,
    /// Whether the code goes on past the end of a line.
    is_block: bool,
    has_lines: bool,
}

impl MarkdownState {
    pub fn pass(&mut self, text: &str) {
        for character in text.chars() {
            if character == '`' {
                self.backticks += 1;
                continue;
            }
            self.end_backticks(matches!(character, '\n' | '\r'));
            self.line = match character {
                '\n' => Line::Blank,
                _ if character.is_whitespace() => self.line,
                '0'..='9' | '.' | ')' | '-' | '*' | '+' | '>' => self.line.max(Line::Markers),
                _ => Line::Text,
            };
            match (&mut self.code, character) {
                (Some(code), '\n') if code.is_block => code.has_lines = true,
                (_, '\n') => self.code = None,
                // A fence in the middle of a sentence opens no block.
                (Some(code), ' ') if code.opened_after_text && !code.has_lines => code.is_block = false,
                _ => {}
            }
        }
    }

    /// Whether a call may start here.
    pub fn admits(mut self, bare_opener: &str) -> bool {
        self.end_backticks(true);
        let is_bracket = bare_opener.len() == 1;
        self.code.is_none() && (!is_bracket || self.line == Line::Blank)
    }

    fn end_backticks(&mut self, ends_line: bool) {
        let backticks = std::mem::take(&mut self.backticks);
        if backticks == 0 {
            return;
        }
        let is_after_text = self.line == Line::Text;
        let closes = |code: &Code| match code.has_lines {
            true => backticks >= code.backticks && (ends_line || !is_after_text),
            false => backticks == code.backticks,
        };
        if self.code.is_none() {
            let is_block = backticks >= FENCE_LENGTH;
            self.code = Some(Code { backticks, opened_after_text: is_after_text, is_block, has_lines: false });
        } else {
            self.code.take_if(|code| closes(code));
        }
        self.line = Line::Text;
    }
}
