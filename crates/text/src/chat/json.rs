//! Turns what a model writes for an object into JSON, as it arrives.
//!
//! Valid JSON keeps its meaning. So do Gemma's bare keys and quotation marks, and Python's literals. Whatever else the
//! model writes, the result is whole JSON: commas and colons are written here, and what is left open is closed.

use serde_json::Value;

use super::escaped;
use super::notation::{Arguments, Notation};
use super::scanner::{End, Lookahead, Scanner};
use super::signature::Signature;

/// Reads one object or list.
#[derive(Clone, Debug, Default)]
pub(super) struct JsonReader {
    /// The notation's own quotation mark, if it has one.
    quote: &'static str,
    /// Marks that end the object, where it is not inside a string.
    exits: Vec<&'static str>,
    /// Marks that mean nothing outside a string.
    strays: Vec<&'static str>,
    /// The tool's signature, if the object is the arguments inside a call's own object.
    signature: Option<Signature>,
    /// What ends a call. They close a string that was left open, if the reply ends with them.
    call_ends: [String; 2],
    /// The bracket that closes each open object or list.
    closers: Vec<char>,
    expects: Expects,
    /// Whether a comma has come since the last entry.
    has_comma: bool,
    within: Within,
    /// Text whose meaning depends on what follows: white space, a bare word, or what may close a string.
    held: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Expects {
    /// The first entry of an object or a list.
    #[default]
    First,
    /// A later entry.
    Next,
    /// The value for a key.
    Value,
}

/// What the reader is in the middle of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Within {
    #[default]
    Nothing,
    Word,
    /// A string, with its quotation mark.
    String(&'static str),
    /// After a quotation mark, which the model may have failed to escape.
    Quote(&'static str),
    /// After the end of a call, inside a string with this quotation mark.
    CallEnd(&'static str),
}

/// How a call's arguments have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Closed,
    /// The model has left the arguments open.
    Abandoned,
}

impl JsonReader {
    pub fn new(notation: &Notation) -> Self {
        let Notation { call, function, .. } = notation;
        let closers = notation.closers();
        let marks = closers.iter().chain(notation.openers).chain(notation.header_marks);
        let exits: Vec<&str> = marks.copied().filter(|mark| mark.len() > 1).collect();
        Self {
            quote: if let Arguments::Quoted(quote) = notation.arguments { quote } else { "" },
            strays: notation.strays.iter().copied().filter(|mark| !exits.contains(mark)).collect(),
            exits,
            call_ends: match call.close {
                "" => Default::default(),
                close => [format!("}}{}{close}", function.close), close.trim().into()],
            },
            ..Self::default()
        }
    }

    /// Makes this a reader of arguments inside a call's own object, where a model may close them too early.
    pub fn inside_call(self, signature: Signature) -> Self {
        Self { signature: Some(signature), ..self }
    }

    /// The JSON for a `text` that is one object or list, and no more.
    pub fn mend(text: &str) -> Option<String> {
        let text = text.trim();
        let mut input = Scanner::whole(text.strip_prefix(['{', '['])?);
        let mut reader = Self::default();
        let mut json = String::new();
        reader.open(text.starts_with('{'), &mut json);
        reader.read(&mut input, &mut json)?;
        input.is_finished().then_some(json)
    }

    /// Reads on, and adds JSON to `out`. Where no brace comes first, the object is an empty one.
    pub fn read(&mut self, input: &mut Scanner, out: &mut String) -> Option<Ending> {
        if self.closers.is_empty() {
            input.take_space();
            if !input.strip("{")? {
                *out += "{}";
                return Some(Ending::Closed);
            }
            self.open(true, out);
        }
        while !self.closers.is_empty() {
            match self.within {
                Within::Nothing | Within::Word if input.is_finished() => return Some(self.abandon(out)),
                Within::Nothing | Within::Word => match input.peek(&[self.quote])? {
                    Some(quote) if self.follows_value() => {
                        self.end_word(out);
                        input.take(quote.len());
                    }
                    Some(quote) => self.open_string(quote, input, out),
                    None if input.peek(&self.exits)?.is_some() => return Some(self.abandon(out)),
                    None => match input.peek(&self.strays)? {
                        Some(stray) => _ = input.take(stray.len()),
                        None => self.character(input, out)?,
                    },
                },
                Within::String(quote) => self.string(quote, input, out)?,
                Within::Quote(quote) | Within::CallEnd(quote) => self.after_quote(quote, input, out)?,
            }
        }
        Some(Ending::Closed)
    }

    /// Reads a character outside a string.
    fn character(&mut self, input: &mut Scanner, out: &mut String) -> Option<()> {
        let next = input.rest().chars().next()?;
        let continues_word = self.within == Within::Word
            && !matches!(next, ',' | '}' | ']' | '"' | '\n')
            && !(self.awaits_key() && matches!(next, ':' | '{' | '['));
        if continues_word {
            self.held += input.take(next.len_utf8());
            return Some(());
        }
        self.end_word(out);
        if let '"' | '\'' = next {
            self.open_string(if next == '"' { "\"" } else { "'" }, input, out);
            return Some(());
        }
        let is_early = next == '}' && self.closers == ['}'] && self.is_closed_early(input)?;
        input.take(next.len_utf8());
        self.has_comma |= next == ',';
        match next {
            '}' if is_early => {}
            // Qwen2.5's template shows its braces doubled, and the model may follow it.
            '{' if self.closers == ['}'] && self.expects == Expects::First => {}
            '{' | '[' => {
                if self.awaits_key() {
                    self.write("\"\"", out);
                }
                self.start_entry(out);
                self.open(next == '{', out);
            }
            '}' => while self.close(out) == Some(']') {},
            ']' if self.closers.iter().rev().take(2).any(|&closer| closer == ']') => {
                while self.close(out) == Some('}') {}
            }
            ',' if self.expects == Expects::Value => self.write("null", out),
            ',' | ':' | ']' => {}
            ' ' | '\t' | '\n' | '\r' => self.held.push(next),
            _ if next.is_whitespace() => {}
            _ => {
                self.write_separator(out);
                self.within = Within::Word;
                self.held.push(next);
            }
        }
        Some(())
    }

    /// Whether more arguments follow the brace that comes next.
    fn is_closed_early(&self, input: &Scanner) -> Option<bool> {
        let Some(signature) = &self.signature else { return Some(false) };
        let has_argument = |mut ahead: Lookahead| {
            let goes_on = ahead.eat("}")? && ahead.eat(",")?;
            Some(goes_on && ahead.string()?.is_some_and(|key| signature.claims(&key)) && ahead.eat(":")?)
        };
        has_argument(input.lookahead()).or(input.end().map(|_| false))
    }

    /// Whether a value came last, with no comma after it.
    fn follows_value(&self) -> bool {
        match self.within {
            Within::Word => !self.awaits_key(),
            _ => self.expects == Expects::Next && !self.has_comma,
        }
    }

    fn open_string(&mut self, quote: &'static str, input: &mut Scanner, out: &mut String) {
        self.end_word(out);
        input.take(quote.len());
        self.write("\"", out);
        self.within = Within::String(quote);
    }

    /// Reads on to the next escape, or to what may close the string.
    fn string(&mut self, quote: &'static str, input: &mut Scanner, out: &mut String) -> Option<()> {
        let is_own = quote == self.quote;
        let backslash = if is_own { "" } else { "\\" };
        let (text, mark) = input.before(&[quote, backslash, &self.call_ends[0], &self.call_ends[1]]);
        *out += &escaped(&text);
        match mark {
            Some("\\") => return escape(input, out),
            Some(mark) => {
                self.within = if mark == quote { Within::Quote(quote) } else { Within::CallEnd(quote) };
                self.held = input.take(mark.len()).into();
                if mark == quote && (is_own || self.expects == Expects::Value) {
                    self.close_string(out);
                }
            }
            None if input.is_finished() => self.close_string(out),
            None => return None,
        }
        Some(())
    }

    /// Decides whether the held text has closed the string.
    fn after_quote(&mut self, quote: &'static str, input: &mut Scanner, out: &mut String) -> Option<()> {
        self.held += input.take_space();
        let closes = match (self.within, input.rest().chars().next()) {
            (_, None) => input.end().map(|_| true)?,
            (Within::CallEnd(_), _) => false,
            (_, Some(',')) if self.closers.last() == Some(&'}') => self.is_comma_of_object(input.lookahead())?,
            (_, Some(',' | ':' | '}' | ']')) => true,
            (_, Some('"')) => self.held.len() > quote.len(),
            _ => input.peek(&self.exits)?.is_some() || input.peek(&self.strays)?.is_some(),
        };
        if closes {
            self.close_string(out);
        } else {
            *out += &escaped(&std::mem::take(&mut self.held));
            self.within = Within::String(quote);
        }
        Some(())
    }

    /// Whether the comma that comes next is followed by a key and a colon, or by the object's end. A key that is too
    /// long to see past counts, so that valid JSON keeps its meaning.
    fn is_comma_of_object(&self, mut ahead: Lookahead) -> Option<bool> {
        ahead.eat(",")?;
        if ahead.sees(&["}", ",", self.quote])? || ahead.sees(&self.exits)? || ahead.sees(&self.strays)? {
            return Some(true);
        }
        if ahead.sees(&["\"", "'"])? {
            let start = ahead.at;
            ahead.string()?;
            if ahead.at == start {
                return Some(true);
            }
        } else {
            ahead.word(":,{}[]()\"'\\")?;
        }
        let is_out_of_sight = |mut ahead: Lookahead| Some(ahead.word("")?.is_empty());
        Some(ahead.sees(&[":"])? || is_out_of_sight(ahead)?)
    }

    fn close_string(&mut self, out: &mut String) {
        self.held.clear();
        out.push('"');
        self.within = Within::Nothing;
    }

    /// A bare word is a key, a number, a literal, or else a string.
    fn end_word(&mut self, out: &mut String) {
        if self.within != Within::Word {
            return;
        }
        let word = std::mem::take(&mut self.held);
        match literal(word.trim_end()).filter(|_| !self.awaits_key()) {
            Some((json, _)) => *out += json,
            None => *out += &Value::from(word.trim_end()).to_string(),
        }
        self.count_entry();
        self.within = Within::Nothing;
    }

    fn awaits_key(&self) -> bool {
        self.closers.last() == Some(&'}') && self.expects != Expects::Value
    }

    /// Writes a key or a value, or the start of one.
    fn write(&mut self, json: &str, out: &mut String) {
        self.start_entry(out);
        *out += json;
    }

    fn start_entry(&mut self, out: &mut String) {
        self.write_separator(out);
        self.count_entry();
    }

    fn write_separator(&mut self, out: &mut String) {
        *out += match self.expects {
            Expects::First => "",
            Expects::Next => ",",
            Expects::Value => ":",
        };
        *out += &std::mem::take(&mut self.held);
    }

    fn count_entry(&mut self) {
        self.has_comma = false;
        self.expects = if self.awaits_key() { Expects::Value } else { Expects::Next };
    }

    fn open(&mut self, is_object: bool, out: &mut String) {
        out.push(if is_object { '{' } else { '[' });
        self.closers.push(if is_object { '}' } else { ']' });
        self.expects = Expects::First;
    }

    /// Closes the innermost object or list, and returns the bracket.
    fn close(&mut self, out: &mut String) -> Option<char> {
        if self.expects == Expects::Value {
            self.write("null", out);
        }
        let closer = self.closers.pop()?;
        *out += &std::mem::take(&mut self.held);
        out.push(closer);
        self.has_comma = false;
        self.expects = Expects::Next;
        Some(closer)
    }

    fn abandon(&mut self, out: &mut String) -> Ending {
        self.end_word(out);
        self.held.clear();
        while self.close(out).is_some() {}
        Ending::Abandoned
    }
}

/// Reads from a backslash on. A backslash that starts no escape of JSON's, as in a path or a pattern, stands for
/// itself.
fn escape(input: &mut Scanner, out: &mut String) -> Option<()> {
    let rest = input.rest().as_bytes();
    let is_final = input.end() == Some(End::Finished);
    // The UTF-16 unit that `\uXXXX` spells at this place, if it does.
    let unit = |at: usize| {
        let spelled = &rest[at..rest.len().min(at + 6)];
        let fits = |(index, byte): (usize, &u8)| b"\\u".get(index).map_or(byte.is_ascii_hexdigit(), |it| it == byte);
        match spelled.iter().enumerate().all(fits) {
            true if spelled.len() == 6 => Some(u16::from_str_radix(str::from_utf8(&spelled[2..]).ok()?, 16).ok()),
            true if !is_final => None,
            _ => Some(None),
        }
    };
    let (length, replacement) = match (unit(0)?, rest.get(1)) {
        (Some(0xd800..0xdc00), _) if matches!(unit(6)?, Some(0xdc00..0xe000)) => (12, None),
        (Some(0xd800..0xe000), _) => (6, Some("\u{fffd}")),
        (Some(_), _) => (6, None),
        (None, Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't')) => (2, None),
        (None, Some(b'\'')) => (2, Some("'")),
        (None, _) => (1, Some("\\\\")),
    };
    let written = input.take(length);
    *out += replacement.unwrap_or(written);
    Some(())
}

/// JSON, or one of the Python words that templates write in its place. With its text as JSON comes its value.
pub(super) fn literal(text: &str) -> Option<(&str, Value)> {
    let json = match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        text => text,
    };
    Some((json, serde_json::from_str(json).ok()?))
}
