//! Turns arguments that are written as elements, such as Qwen's `<parameter=KEY>`, into JSON as they arrive.
//!
//! Nothing in a value is escaped, and a model may leave a closing mark out. So a mark ends a value only if what follows
//! it goes on with the call, and is otherwise a part of the value.

use std::collections::HashSet;

use serde_json::Value;

use super::escaped;
use super::json::{Ending, literal};
use super::notation::{Elements, MalformedEnds, Marks, Notation, TypeMarks};
use super::scanner::{End, Scanner};
use super::signature::Signature;

/// The most bytes from a closing mark on that are dropped as the model's mistake. More are a part of the value, as the
/// mark is.
const MAX_MALFORMED_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct ElementReader {
    notation: &'static Notation,
    key_marks: Marks,
    value_marks: Marks,
    type_marks: Option<TypeMarks>,
    malformed_ends: Option<MalformedEnds>,
    signature: Signature,
    keys: HashSet<String>,
    /// The key of the value that is being read.
    key: Key,
    /// Where a value that a grammar writes as JSON has come to.
    quoting: Option<Quoting>,
    /// The value so far, if only its whole text tells its type. `None` for a string, which is passed on as it comes.
    whole: Option<String>,
    /// Text that is a part of the value only if the value goes on.
    held: String,
    /// If that text starts with a closing mark, what the mark's line had before it.
    held_close: Option<Line>,
    /// Whether the mark that ended the last value has ended all arguments.
    is_closed: bool,
    /// Whether the line of the value's key is indented.
    is_indented: bool,
    line: Line,
    /// Whether the value has more than one line so far.
    has_lines: bool,
    at: Position,
}

#[derive(Clone, Debug, Default)]
struct Key {
    name: String,
    /// How the value is written, where the key's mark says so.
    form: Option<Form>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    String,
    Json,
}

/// Whether valid JSON is inside one of its strings.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quoting {
    Outside,
    Inside,
    Escape,
}

impl Quoting {
    fn after(self, text: &str) -> Self {
        text.bytes().fold(self, |quoting, byte| match (quoting, byte) {
            (Self::Outside, b'"') | (Self::Escape, _) => Self::Inside,
            (Self::Inside, b'"') => Self::Outside,
            (Self::Inside, b'\\') => Self::Escape,
            _ => quoting,
        })
    }
}

/// What has come since the last line's end.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Line {
    Empty,
    Indent,
    /// Text, in the first line of a value.
    First,
    Later,
}

impl Line {
    fn after(self, text: &str) -> Self {
        text.chars().fold(self, |line, character| match (line, character) {
            (_, '\n') => Self::Empty,
            (Self::Empty | Self::Indent, ' ' | '\t') => Self::Indent,
            (Self::First, _) => Self::First,
            _ => Self::Later,
        })
    }
}

/// Where in the arguments the reader is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Position {
    Start,
    Between,
    /// Before the mark that opens a value.
    Key,
    /// Before a value's first character.
    Opened,
    Value,
    /// After this mark, which may have ended the value.
    Mark(&'static str),
    /// After a value that ended with the function. A grammar goes on with any key that is still required.
    Closed,
}

impl ElementReader {
    pub fn new(notation: &'static Notation, elements: Elements, signature: Signature) -> Self {
        Self {
            notation,
            key_marks: elements.key.unquoted(),
            value_marks: elements.value,
            type_marks: elements.types,
            malformed_ends: notation.malformed_ends(elements),
            signature,
            keys: HashSet::new(),
            key: Key::default(),
            quoting: None,
            whole: None,
            held: String::new(),
            held_close: None,
            is_closed: false,
            is_indented: false,
            line: Line::Empty,
            has_lines: false,
            at: Position::Start,
        }
    }

    /// Reads on, and adds JSON to `out`.
    pub fn read(&mut self, input: &mut Scanner, out: &mut String) -> Option<Ending> {
        loop {
            self.at = match self.at {
                Position::Start => {
                    out.push('{');
                    Position::Between
                }
                Position::Between => match self.between(input)? {
                    // A grammar leaves a key empty that the model has opened when none was left.
                    Ok(key) if key.name.is_empty() && self.signature.is_enforced() && !self.signature.lists("") => {
                        Position::Between
                    }
                    Ok(key) => self.start_entry(key, out),
                    Err(ending) => {
                        out.push('}');
                        return Some(ending);
                    }
                },
                Position::Key => {
                    let mut open = self.value_marks.open;
                    if !open.trim().is_empty() {
                        input.take_space();
                        open = open.trim_start();
                    }
                    input.strip(open).map(|_| Position::Opened)?
                }
                Position::Opened => self.start_value(input, out)?,
                Position::Value if self.signature.is_enforced() => self.enforced_value(input, out)?,
                Position::Value => self.value(input, out)?,
                Position::Mark(mark) => self.after_mark(mark, input, out)?,
                Position::Closed => {
                    input.take_space();
                    self.is_closed = input.peek(&[self.key_marks.open])?.is_none();
                    Position::Between
                }
            };
        }
    }

    /// The next key, or how the arguments have ended.
    fn between(&mut self, input: &mut Scanner) -> Option<Result<Key, Ending>> {
        if self.is_closed {
            return Some(Err(Ending::Closed));
        }
        self.line = self.line.after(input.take_space());
        if let Some((key, length)) = self.next_key(input)? {
            input.take(length);
            self.is_indented = self.line == Line::Indent;
            self.line = Line::First;
            return Some(Ok(key));
        }
        Some(Err(if input.peek(&self.notation.closers())?.is_some() { Ending::Closed } else { Ending::Abandoned }))
    }

    /// The key that comes next, if one does, with the length of all that is written for it.
    fn next_key(&self, input: &Scanner) -> Option<Option<(Key, usize)>> {
        let mut ahead = input.lookahead();
        if !ahead.eat(self.key_marks.open)? {
            return Some(None);
        }
        let start = ahead.at;
        let close = self.key_marks.close;
        loop {
            let word = ahead.word(&close[..1])?;
            if ahead.eat(close)? {
                return Some(Some((self.key(&input.rest()[start..ahead.at]), ahead.at)));
            } else if word.is_empty() {
                return Some(None);
            }
        }
    }

    /// Reads a key that is `written` with its closing mark.
    fn key(&self, written: &str) -> Key {
        let mut marks =
            self.type_marks.iter().flat_map(|marks| [(marks.string, Form::String), (marks.json, Form::Json)]);
        let typed = marks.find_map(|(mark, form)| Some((written.strip_suffix(mark)?, Some(form))));
        let (name, form) = typed.unwrap_or((&written[..written.len() - self.key_marks.close.len()], None));
        let name = name.trim();
        Key { name: if self.signature.lists(name) { name } else { name.trim_matches(['"', '\'']) }.into(), form }
    }

    fn start_entry(&mut self, key: Key, out: &mut String) -> Position {
        *out += &format!("{}{}: ", if self.keys.is_empty() { "" } else { ", " }, Value::from(&*key.name));
        self.keys.insert(key.name.clone());
        self.key = key;
        self.has_lines = false;
        Position::Key
    }

    fn start_value(&mut self, input: &mut Scanner, out: &mut String) -> Option<Position> {
        let is_enforced = self.signature.is_enforced();
        if let Some(MalformedEnds { unclosed, .. }) = self.malformed_ends.as_ref().filter(|_| is_enforced)
            && let Some(end) = input.peek(&[self.value_marks.close.trim(), unclosed])?
        {
            let ends_function = end == unclosed;
            input.take(end.len());
            self.whole = Some(String::new());
            return Some(self.end_enforced_value(ends_function, out));
        }
        let first = input.rest().chars().next().or(input.end().map(|_| ' '))?;
        let Key { name, form } = &self.key;
        let is_string = match form {
            Some(Form::Json) => false,
            Some(Form::String) if self.signature.takes_string(name) => true,
            _ => self.signature.is_string(name, first),
        };
        let is_json = form.map_or(!self.signature.is_bare(name), |form| form == Form::Json);
        self.quoting = (is_enforced && is_json).then_some(Quoting::Outside);
        self.whole = (!is_string).then(String::new);
        *out += if is_string { "\"" } else { "" };
        Some(Position::Value)
    }

    /// Reads a value that ends exactly where the grammar ends it.
    fn enforced_value(&mut self, input: &mut Scanner, out: &mut String) -> Option<Position> {
        let Some(MalformedEnds { before_key, before_close, unclosed }) = self.malformed_ends.clone() else {
            return self.up_to_first_close(input, out);
        };
        let unclosed = format!("\n{unclosed}");
        let (text, mark) = input.before(&[self.value_marks.close.trim_end(), &before_key, &before_close, &unclosed]);
        self.pass_on(&text, out);
        let Some(mark) = mark else { return input.is_finished().then(|| self.end_value(out)) };
        input.take(mark.strip_suffix(self.key_marks.open).unwrap_or(mark).len());
        Some(self.end_enforced_value(mark == before_close || mark == unclosed, out))
    }

    /// Reads a value that ends at the first closing mark that is not in one of its JSON's strings.
    fn up_to_first_close(&mut self, input: &mut Scanner, out: &mut String) -> Option<Position> {
        let (text, mark) = input.until(&[self.value_marks.close.trim_end()]);
        self.pass_on(&text, out);
        let Some(mark) = mark else { return input.is_finished().then(|| self.end_value(out)) };
        if self.quoting.is_none_or(|quoting| quoting == Quoting::Outside) {
            return Some(self.end_value(out));
        }
        self.pass_on(mark, out);
        Some(Position::Value)
    }

    fn end_enforced_value(&mut self, ends_function: bool, out: &mut String) -> Position {
        let between = self.end_value(out);
        if ends_function { Position::Closed } else { between }
    }

    fn value(&mut self, input: &mut Scanner, out: &mut String) -> Option<Position> {
        let close = self.value_marks.close;
        let (text, mark) = input.before(&[&[close.trim(), self.key_marks.open][..], &self.notation.closers()].concat());
        self.add(&text, out);
        let Some(mark) = mark else { return input.is_finished().then(|| self.end_value(out)) };
        // A mark that is indented unlike the call's own is in a file that the value quotes.
        let needs_no_line = mark == close.trim() && self.malformed_ends.is_none();
        let is_aligned = self.line != Line::Indent || self.is_indented || needs_no_line;
        if mark == close.trim() {
            // Of the closing marks, only the last can have ended the value.
            self.held_close = None;
            self.add("", out);
            self.held_close = Some(self.line);
        }
        if mark == self.key_marks.open {
            let is_next =
                |(Key { name, .. }, _): (Key, usize)| !self.keys.contains(&name) && self.signature.accepts(&name);
            let may_start = self.line != Line::Later || self.held_close == Some(Line::Empty);
            if is_aligned && may_start && self.next_key(input)?.is_some_and(is_next) {
                return Some(self.end_value(out));
            }
        } else if is_aligned {
            self.held += input.take(mark.len());
            self.line = Line::Later;
            return Some(Position::Mark(mark));
        }
        self.add(input.take(mark.len()), out);
        Some(Position::Value)
    }

    fn after_mark(&mut self, mark: &'static str, input: &mut Scanner, out: &mut String) -> Option<Position> {
        let space = input.take_space();
        self.line = self.line.after(space);
        self.held += space;
        let Notation { section, call, function, .. } = self.notation;
        let closes_value = mark == self.value_marks.close.trim();
        // After a value of one line, a closing mark that has its own line and comes twice is the model's mistake.
        let may_repeat = closes_value && !self.has_lines && self.held.starts_with('\n');
        if may_repeat && input.end() != Some(End::Cut) && input.strip(mark)? {
            self.held += mark;
            return Some(Position::Mark(mark));
        }
        let mut followers = vec![section.close.trim(), call.close.trim(), call.open.trim(), function.unquoted().open];
        followers.extend(self.notation.header_marks);
        if closes_value {
            followers.extend([self.key_marks.open, function.close.trim()]);
        }
        let is_cut = input.end() == Some(End::Cut) && input.peek(&followers).is_none();
        if is_cut || input.is_finished() || input.peek(&followers)?.is_some() {
            self.is_closed = !closes_value && !is_cut;
            return Some(self.end_value(out));
        }
        self.add("", out);
        Some(Position::Value)
    }

    /// Adds to the value, and holds back what may belong to its end.
    fn add(&mut self, text: &str, out: &mut String) {
        let close = self.value_marks.close;
        let padding = &close[..close.len() - close.trim_start().len()];
        self.line = self.line.after(text);
        let mut text = std::mem::take(&mut self.held) + text;
        self.held_close = self.held_close.filter(|_| text.len() <= MAX_MALFORMED_BYTES);
        if self.held_close.is_some() {
            self.held = text;
            return;
        }
        self.held = text.split_off(text.strip_suffix(padding).map_or(text.len(), str::len));
        self.pass_on(&text, out);
    }

    fn pass_on(&mut self, text: &str, out: &mut String) {
        self.has_lines |= text.contains('\n');
        self.quoting = self.quoting.map(|quoting| quoting.after(text));
        match &mut self.whole {
            Some(whole) => *whole += text,
            None => *out += &escaped(text),
        }
    }

    fn end_value(&mut self, out: &mut String) -> Position {
        self.held.clear();
        self.held_close = None;
        match self.whole.take() {
            Some(whole) => *out += &self.typed(&whole),
            None => out.push('"'),
        }
        Position::Between
    }

    /// The JSON for the value's `whole` text. A mark of JSON counts unless the schema rules that value out.
    fn typed(&self, whole: &str) -> String {
        match literal(whole.trim()).filter(|_| self.key.form == Some(Form::Json)) {
            Some((json, value)) if self.signature.is_enforced() || self.signature.allows(&self.key.name, &value) => {
                json.into()
            }
            _ => self.signature.typed(&self.key.name, whole),
        }
    }
}
