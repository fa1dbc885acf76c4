//! Parts a reply into reasoning, text and calls, as it arrives.

use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_json::Value;

use super::arguments::{Object, Parameters};
use super::scanner::Scanner;
use super::{Calls, Conversation, Dialect, Opening, Tool};

/// A part of a reply. However the reply's text is cut, the pieces are the same once neighbours of one kind are joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// Starts a call of the tool with this name.
    Call(String),
    /// More of the last call's arguments, which add up to a JSON object unless the model errs or is cut short.
    Arguments(String),
    /// The reply should end here: at this stop string, or after the one call that it may make. Nothing follows.
    Stop(Option<String>),
}

/// Reads one reply. The default takes all of it as text.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    dialect: Dialect,
    tools: Arc<[Tool]>,
    /// For each tool, whether a grammar holds its calls to its parameters.
    enforced: Arc<[bool]>,
    must_call: bool,
    one_call: bool,
    /// Whether a limit ended the reply, and not the model.
    cut: bool,
    stops: Arc<[String]>,
    state: State,
    input: Scanner,
    /// Text that may be the start of a stop string.
    output: Scanner,
    /// White space next to a mark is no part of the reply. This is what may turn out to be, or `None` just after one.
    space: Option<String>,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug, Default)]
enum State {
    /// All that comes is text.
    #[default]
    Plain,
    Start,
    /// Gemma names the channel that it opens.
    Channel,
    Reasoning,
    Text,
    /// After a call's first mark, or in the header of one of harmony's messages.
    Head,
    Object(Object),
    Parameters(Parameters),
    /// Between a call's arguments and its last mark.
    Tail,
    Stopped,
}

static JSON_HEAD: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"^\s*\{\s*"name"\s*:\s*"([^"\\<]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{"#));
static XML_HEAD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*<function=([^<>\s]+)>"));
static GEMMA_HEAD: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*call:([^<{\s]+)\s*\{"));
static RECIPIENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\bto=([^<\s]+)"));

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

impl ReplyParser {
    pub(crate) fn new(dialect: Dialect, opening: Opening, conversation: &Conversation, enforced: &[bool]) -> Self {
        let Conversation { ref tools, must_call, one_call, continues, .. } = *conversation;
        let state = match opening {
            Opening::Free if dialect.calls() == Calls::Harmony => State::Head,
            Opening::Free => State::Start,
            Opening::Reasoning => State::Reasoning,
            Opening::Answer => State::Text,
        };
        let space = (continues || dialect.reasoning.is_none() || opening == Opening::Free).then(String::new);
        let (tools, enforced) = (tools.as_slice().into(), enforced.into());
        Self { dialect, tools, enforced, must_call, one_call, state, space, ..Self::default() }
    }

    /// Ends the reply where its text, but not its reasoning or a call, has one of these. Empty ones do not count.
    pub fn stopping_at(self, stops: &[String]) -> Self {
        let mut stops: Vec<String> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        stops.sort_by_key(String::len);
        Self { stops: stops.into(), ..self }
    }

    /// Takes more of the reply, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.input.text += text;
        while self.advance().is_some() {}
        std::mem::take(&mut self.pieces)
    }

    /// Returns the rest, when the reply has ended.
    pub fn finish(&mut self) -> Vec<Piece> {
        self.input.ended = true;
        while self.advance().is_some() {}
        if matches!(self.state, State::Text) {
            let space = self.space.take().unwrap_or_default();
            self.text(&space);
        }
        self.end_text();
        self.state = State::Stopped;
        std::mem::take(&mut self.pieces)
    }

    /// Returns the rest, when a limit has ended the reply. A call stays open, or is dropped if its arguments have not
    /// started.
    pub fn cut_short(&mut self) -> Vec<Piece> {
        self.cut = true;
        self.finish()
    }

    /// Gives `None` when it needs more text.
    fn advance(&mut self) -> Option<()> {
        let ([open, close], harmony) = (self.dialect.call_marks(), self.dialect.calls() == Calls::Harmony);
        let [thinks, answers] = self.dialect.reasoning_marks();
        let next = match &mut self.state {
            State::Stopped => return None,
            State::Start => {
                let space = self.input.text.len() - self.input.text.trim_start().len();
                if !self.input.strip(space, thinks)? {
                    self.state = State::Text;
                    return Some(());
                }
                if self.dialect.calls() == Calls::Gemma { State::Channel } else { State::Reasoning }
            }
            State::Channel => self.input.strip(0, "thought").map(|_| State::Reasoning)?,
            State::Reasoning => {
                let (text, mark) =
                    if harmony { self.input.until(&[open, close]) } else { self.input.until(&[answers]) };
                let text = self.spaced(&text, true);
                self.emit(Piece::Reasoning, text);
                mark.map(|_| if harmony { State::Head } else { State::Text })?
            }
            State::Plain | State::Text => {
                let calls = !self.tools.is_empty() && !harmony;
                let (text, mark) = self.input.until(&[open, close][..if harmony { 2 } else { usize::from(calls) }]);
                let text = if matches!(self.state, State::Plain) { text } else { self.spaced(&text, calls) };
                self.text(&text);
                mark.map(|_| State::Head)?
            }
            State::Head if harmony => return self.header(),
            State::Head => return self.head(),
            State::Object(object) => {
                let mut json = String::new();
                let ended = object.read(&mut self.input, &mut json);
                self.emit(Piece::Arguments, json);
                ended.then(|| self.end_call(State::Tail))?
            }
            State::Parameters(parameters) => {
                let mut json = String::new();
                let mut mark = parameters.read(&mut self.input, &mut json);
                // A model may end its reply without closing the function.
                if mark.is_none() && self.input.ended && !self.cut && parameters.are_whole() {
                    json.push('}');
                    mark = Some(close);
                }
                self.emit(Piece::Arguments, json);
                self.end_call(if mark? == close { State::Text } else { State::Tail })
            }
            State::Tail => match self.input.until(&[open, close]).1? {
                mark if harmony || mark == open => State::Head,
                _ => State::Text,
            },
        };
        // Until a call has a name, it may still be text, and the space before it too.
        let undecided = !harmony && matches!((&self.state, &next), (State::Text, State::Head));
        self.space = self.space.take().filter(|_| undecided);
        self.enter(next)
    }

    fn enter(&mut self, state: State) -> Option<()> {
        (!matches!(self.state, State::Stopped)).then(|| self.state = state)
    }

    /// Reads up to a call's arguments.
    fn head(&mut self) -> Option<()> {
        let [open, close] = self.dialect.call_marks();
        let (head, lead) = match self.dialect.calls() {
            Calls::Xml => (&XML_HEAD, "<function="),
            Calls::Gemma => (&GEMMA_HEAD, "call:"),
            _ => (&JSON_HEAD, "{"),
        };
        if let Some((length, name)) = head.captures(&self.input.text).map(|it| (it[0].len(), it[1].to_owned())) {
            let tool = self.tools.iter().position(|tool| tool.name() == name);
            self.call(name);
            if self.dialect.calls() == Calls::Xml {
                self.input.take(length);
                self.emit(Piece::Arguments, "{".into());
                let parameters = tool.map(|at| Parameters::new(self.tools[at].parameters().clone(), self.enforced[at]));
                return self.enter(State::Parameters(parameters.unwrap_or_default()));
            }
            self.input.take(length - 1);
            return self.enter(State::Object(Object::default()));
        }

        // Another order of keys shows only in the whole, and what is no call at all stays text.
        let (inside, end) = match self.input.through(close) {
            Some(inside) => (inside, close),
            None => (self.input.ended.then(|| std::mem::take(&mut self.input.text))?, ""),
        };
        let call: Value = serde_json::from_str(&inside).unwrap_or_default();
        let Some(name) = call["name"].as_str() else {
            let start = inside.trim_start();
            if self.cut && end.is_empty() && (start.starts_with(lead) || lead.starts_with(start)) {
                return None;
            }
            let space = self.space.replace(String::new()).unwrap_or_default();
            self.text(&format!("{space}{open}{inside}{end}"));
            return self.enter(State::Text);
        };
        self.call(name.into());
        let arguments = match &call["arguments"] {
            Value::Null => "{}".into(),
            Value::String(json) => json.clone(),
            other => other.to_string(),
        };
        self.emit(Piece::Arguments, arguments);
        let next = self.end_call(State::Text);
        self.enter(next)
    }

    /// Reads what harmony puts before a message: its channel, and whom it is for.
    fn header(&mut self) -> Option<()> {
        let Some(header) = self.input.through("<|message|>") else {
            // A model that leaves the format has still said something.
            let is_text = self.input.ended && !self.input.text.contains("<|") && self.space.is_some();
            return is_text.then(|| self.state = State::Text);
        };
        let recipient = RECIPIENT.captures(&header).map(|found| found[1].to_owned());
        let function = recipient.as_ref().and_then(|name| name.strip_prefix("functions."));
        self.space = None;
        let next = match function.filter(|_| !self.tools.is_empty()) {
            Some(name) => {
                self.call(name.into());
                State::Object(Object::default())
            }
            None if recipient.is_some() || header.contains("<|channel|>analysis") => State::Reasoning,
            None => State::Text,
        };
        self.enter(next)
    }

    fn call(&mut self, name: String) {
        self.space = None;
        self.end_text();
        self.emit(Piece::Call, name);
    }

    fn end_call(&mut self, next: State) -> State {
        if self.one_call {
            self.stop(None);
        }
        next
    }

    /// Drops white space after a mark, and `holds` back any that a mark may follow.
    fn spaced(&mut self, text: &str, holds: bool) -> String {
        let mut text = self.space.as_ref().map_or_else(|| text.trim_start().into(), |space| format!("{space}{text}"));
        if self.space.is_some() || !text.is_empty() {
            self.space = Some(text.split_off(if holds { text.trim_end().len() } else { text.len() }));
        }
        text
    }

    fn text(&mut self, text: &str) {
        // A forced call has no text around it: this is a part of one of its marks.
        if self.must_call {
            return;
        }
        self.output.text += text;
        let stops = self.stops.clone();
        let (text, stop) = self.output.until(&stops.iter().map(String::as_str).collect::<Vec<_>>());
        self.emit(Piece::Text, text);
        if let Some(stop) = stop {
            self.stop(Some(stop.into()));
        }
    }

    fn end_text(&mut self) {
        self.output.ended = true;
        self.text("");
        self.output.ended = false;
    }

    fn stop(&mut self, at: Option<String>) {
        if !matches!(std::mem::replace(&mut self.state, State::Stopped), State::Stopped) {
            self.pieces.push(Piece::Stop(at));
        }
    }

    fn emit(&mut self, kind: fn(String) -> Piece, text: String) {
        if !text.is_empty() && !matches!(self.state, State::Stopped) {
            self.pieces.push(kind(text));
        }
    }
}
