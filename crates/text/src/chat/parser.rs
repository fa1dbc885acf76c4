//! Splits a reply into reasoning, text and calls, as it arrives.
//!
//! Each step either takes text for good or waits for more, and none depends on where the text was cut. So a stream
//! and a whole reply agree, and the work is in proportion to the reply.

use serde_json::Value;

use super::call_prefix::{self, Call, CallPrefix, Header};
use super::elements::ElementReader;
use super::json::{Ending, JsonReader};
use super::markdown::MarkdownState;
use super::notation::{Arguments, Notation};
use super::output::{Output, Piece, Space};
use super::scanner::{End, Scanner};
use super::signature::Signature;
use super::tentative::TentativeCalls;
use super::tool_set::ToolSet;
use super::{ChatFormat, Conversation, ReplyStart, escaped};

/// Reads one reply. The default takes all of it as text.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    chat_format: ChatFormat,
    tools: ToolSet,
    must_call: bool,
    one_call: bool,
    state: State,
    input: Scanner,
    output: Output,
    markdown: MarkdownState,
    /// Calls inside the reasoning, which count if the reply ends with them.
    tentative: Option<Box<TentativeCalls>>,
    /// A closing mark that is due, and is no part of the text when it comes.
    pending_close: &'static str,
    /// Whether the model has left the arguments of its last call open.
    is_abandoned: bool,
}

/// Where in the reply the parser is.
#[derive(Clone, Debug, Default)]
enum State {
    /// All that comes is text.
    #[default]
    Plain,
    /// Reasoning may open.
    Start,
    Reasoning,
    AfterReasoning,
    Text,
    /// At a message's header.
    Header {
        in_reasoning: bool,
    },
    /// In a message to one of the tools that gpt-oss has on OpenAI's servers, which nobody offered.
    BuiltInTool,
    /// At a mark that may open a call. Unless the call is `announced`, the mark may well be text.
    CallPrefix {
        opener: &'static str,
        announced: bool,
    },
    /// In a JSON object that may be a call. `reader` is `None` once the object has ended.
    Object {
        reader: Option<JsonReader>,
        json: String,
        announced: bool,
    },
    Arguments {
        reader: Reader,
        in_object: bool,
    },
    /// Among the marks that close a call.
    Tail {
        in_object: bool,
        is_closed: bool,
    },
    Ended,
}

#[derive(Clone, Debug)]
enum Reader {
    Json(JsonReader),
    Elements(Box<ElementReader>),
    /// A reader of one string, which gpt-oss has written in place of an object.
    BareString,
}

impl ReplyParser {
    pub(crate) fn new(
        chat_format: ChatFormat,
        reply_start: ReplyStart,
        conversation: &Conversation,
        enforced: &[Option<Signature>],
    ) -> Self {
        let Conversation { ref tools, must_call, one_call, continues, .. } = *conversation;
        let state = match reply_start {
            ReplyStart::Reasoning => State::Reasoning,
            ReplyStart::Answer if continues => State::Text,
            _ if chat_format.has_headers() => State::Header { in_reasoning: false },
            ReplyStart::Free | ReplyStart::Answer => State::Start,
        };
        let mut output = Output::default();
        if continues || chat_format.reasoning.is_none() || reply_start == ReplyStart::Free {
            output.text_space = Space::KEPT;
        }
        if continues {
            output.reasoning_space = Space::KEPT;
        }
        Self {
            chat_format,
            tools: ToolSet::new(chat_format.notation, tools, enforced),
            must_call,
            one_call,
            state,
            output,
            ..Self::default()
        }
    }

    /// Ends the reply where its text, but not its reasoning or a call, has one of the `stops`. Empty strings do not
    /// count.
    pub fn stopping_at(mut self, stops: &[String]) -> Self {
        let mut stops: Vec<String> = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        stops.sort_by_key(String::len);
        self.output.stops = stops.into();
        self
    }

    /// Takes more of the reply, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.input.push(text);
        self.run();
        std::mem::take(&mut self.output.pieces)
    }

    /// Returns the rest, when the reply has ended.
    pub fn finish(&mut self) -> Vec<Piece> {
        self.end(End::Finished)
    }

    /// Returns the rest, when a limit has ended the reply. A call stays open, or is dropped if its arguments have not
    /// started.
    pub fn cut_short(&mut self) -> Vec<Piece> {
        self.end(End::Cut)
    }

    /// Whether the model has closed the arguments of its last call.
    pub(super) fn has_whole_calls(&self) -> bool {
        !self.is_abandoned
    }

    fn end(&mut self, end: End) -> Vec<Piece> {
        self.input.set_end(end);
        self.run();
        // What still waits has been cut. It is text, unless it is the start of a call or of a header.
        if let State::Start
        | State::AfterReasoning
        | State::CallPrefix { announced: false, .. }
        | State::Object { announced: false, .. } = self.state
        {
            self.flush_tentative();
            let text = self.input.unpin() + self.input.rest();
            self.text(&text);
        }
        self.flush_tentative();
        self.output.end_text();
        self.state = State::Ended;
        std::mem::take(&mut self.output.pieces)
    }

    fn run(&mut self) {
        while let Some(state) = self.step() {
            self.state = state;
        }
    }

    /// The next state, or `None` if that needs more text.
    fn step(&mut self) -> Option<State> {
        match self.state {
            _ if self.output.is_stopped => None,
            State::Ended => None,
            State::Plain => {
                self.output.text_space = Space::KEPT;
                self.output.text(&self.input.until(&[]).0, false);
                None
            }
            State::Start => self.start(),
            State::Reasoning => self.reasoning(),
            State::AfterReasoning => self.after_reasoning(),
            State::Text => self.answer(),
            State::Header { in_reasoning } => self.header(in_reasoning),
            State::BuiltInTool => {
                let (_, mark) = self.input.before(self.chat_format.notation.header_marks);
                mark.map(|_| State::Header { in_reasoning: false })
            }
            State::CallPrefix { opener, announced } => self.prefix(opener, announced),
            State::Object { .. } => self.object(),
            State::Arguments { .. } => self.arguments(),
            State::Tail { in_object, is_closed } => self.tail(in_object, is_closed),
        }
    }

    fn start(&mut self) -> Option<State> {
        let Some(reasoning) = self.chat_format.reasoning else { return Some(State::Text) };
        self.output.text(self.input.take_space(), true);
        let Some(mark) = self.input.peek(&[reasoning.marks.open.trim(), reasoning.marks.close.trim()])? else {
            return Some(State::Text);
        };
        self.input.take(mark.len());
        self.output.text_space = Space::Dropped;
        Some(if mark == reasoning.marks.open.trim() { State::Reasoning } else { State::AfterReasoning })
    }

    /// The marks that may open a call in this reply.
    fn openers(&self) -> impl Iterator<Item = &'static str> + use<> {
        let Notation { openers, bare_openers, .. } = self.chat_format.notation;
        let has_tools = !self.tools.is_empty();
        openers.iter().chain(*bare_openers).copied().filter(move |_| has_tools)
    }

    /// The mark that opens reasoning, where it is a control token and so counts anywhere.
    fn reasoning_control(&self) -> &'static str {
        self.chat_format.notation.reasoning.map_or("", |reasoning| reasoning.marks.open.trim())
    }

    fn reasoning(&mut self) -> Option<State> {
        let notation = self.chat_format.notation;
        let close = self.chat_format.reasoning.map_or("", |reasoning| reasoning.marks.close.trim());
        let openers: Vec<&str> = self.openers().filter(|opener| opener.len() > 1 && !self.must_call).collect();
        let marks = [notation.header_marks, &[close, self.reasoning_control()], &openers, notation.strays].concat();
        let (text, mark) = self.input.before(&marks);
        self.think(&text);
        let Some(mark) = mark else { return self.input.is_finished().then_some(State::AfterReasoning) };
        if notation.header_marks.contains(&mark) {
            return Some(State::Header { in_reasoning: true });
        }
        self.input.take(mark.len());
        if mark == close {
            return Some(State::AfterReasoning);
        }
        let is_tentative = self.tentative.as_mut().is_some_and(|tentative| tentative.push(mark));
        if !is_tentative {
            self.flush_tentative();
        }
        if !is_tentative && openers.contains(&mark) {
            let chat_format = ChatFormat { reasoning: None, ..self.chat_format };
            let parser = Self { chat_format, tools: self.tools.clone(), state: State::Text, ..Self::default() };
            self.tentative = Some(Box::new(TentativeCalls::new(parser, self.tools.clone())));
            self.think(mark);
        }
        Some(State::Reasoning)
    }

    fn think(&mut self, text: &str) {
        if !self.tentative.as_mut().is_some_and(|tentative| tentative.push(text)) {
            self.flush_tentative();
            self.output.reasoning(text);
        }
    }

    /// Passes the tentative calls on as the reasoning that they have turned out to be.
    fn flush_tentative(&mut self) {
        if let Some(tentative) = self.tentative.take() {
            self.output.reasoning(&tentative.text);
        }
    }

    fn after_reasoning(&mut self) -> Option<State> {
        if !self.output.has_text {
            self.output.text_space = Space::Dropped;
        }
        self.output.text(self.input.take_space(), true);
        if let Some(tentative) = &mut self.tentative {
            if self.input.rest().is_empty() && !self.input.is_finished() {
                return None;
            } else if self.input.is_finished() && tentative.ends_whole() {
                self.input = Scanner::whole(&tentative.text);
                self.tentative = None;
            }
        }
        self.flush_tentative();
        let answer =
            self.chat_format.reasoning.map(|reasoning| reasoning.answer).filter(|_| !self.chat_format.has_headers());
        if let Some(answer) = answer
            && self.input.strip(answer.open)?
        {
            self.pending_close = answer.close;
        }
        self.output.reasoning_space = Space::Dropped;
        Some(State::Text)
    }

    fn answer(&mut self) -> Option<State> {
        let notation = self.chat_format.notation;
        let openers: Vec<&str> = self.openers().collect();
        let marks = [notation.header_marks, &[self.reasoning_control(), self.pending_close], &openers, notation.strays]
            .concat();
        let (text, mark) = self.input.before(&marks);
        self.text(&text);
        let mark = mark?;
        if notation.header_marks.contains(&mark) {
            return Some(State::Header { in_reasoning: false });
        } else if openers.contains(&mark) {
            let announced = notation.openers.contains(&mark);
            let may_open = announced || self.markdown.admits(mark);
            return Some(if may_open { State::CallPrefix { opener: mark, announced } } else { self.no_call(mark) });
        }
        self.input.take(mark.len());
        if mark == self.pending_close {
            self.pending_close = "";
        }
        Some(if mark == self.reasoning_control() { State::Reasoning } else { State::Text })
    }

    fn text(&mut self, text: &str) {
        // A forced call has no text around it: this is a part of one of its marks.
        if self.must_call && self.input.end() == Some(End::Cut) {
            return;
        }
        self.markdown.pass(text);
        self.output.text(text, !self.tools.is_empty());
    }

    /// Takes an opener that has opened nothing.
    fn no_call(&mut self, opener: &str) -> State {
        self.input.take(opener.len());
        if !self.chat_format.notation.strays.contains(&opener) {
            self.text(opener);
        }
        State::Text
    }

    fn header(&mut self, in_reasoning: bool) -> Option<State> {
        let notation = self.chat_format.notation;
        let mut ahead = self.input.lookahead();
        let Header { channel, recipient, starts_message } = call_prefix::header(&mut ahead, notation, &self.tools)?;
        let may_name_again = notation.recipient.is_some() && recipient.is_some() && !self.tools.is_empty();
        if may_name_again && ahead.sees(&[notation.call.open.trim(), notation.function.unquoted().open])? {
            self.input.take(ahead.at);
            return Some(State::CallPrefix { opener: "", announced: true });
        }
        let function = recipient.as_deref().and_then(|recipient| {
            // A model may put a tool in any namespace, or in none.
            let mut names = std::iter::successors(Some(recipient), |name| Some(name.split_once('.')?.1));
            recipient.strip_prefix("functions.").or_else(|| names.find(|name| self.tools.knows(name)))
        });
        if let Some(name) = function.filter(|name| !name.is_empty() && !self.tools.is_empty()) {
            let is_bare = !(ahead.sees(&["{"])? || ahead.sees(notation.header_marks)? || ahead.is_at_end()?);
            self.input.take(ahead.at);
            self.output.call(name.into());
            if !is_bare {
                return Some(State::Arguments { reader: Reader::Json(JsonReader::new(notation)), in_object: false });
            }
            self.output.arguments(format!("{{{}: \"", Value::from(self.tools.signature(name).main_key())));
            return Some(State::Arguments { reader: Reader::BareString, in_object: false });
        }
        self.input.take(ahead.at);
        if starts_message && !self.output.has_text {
            self.output.text_space = Space::Dropped;
        }
        Some(match channel {
            Some("analysis") => State::Reasoning,
            Some("final") => State::Text,
            _ if function.is_some() => State::Reasoning,
            _ if recipient.is_some() => State::BuiltInTool,
            _ if in_reasoning && !starts_message => State::Reasoning,
            _ => State::Text,
        })
    }

    fn prefix(&mut self, opener: &'static str, announced: bool) -> Option<State> {
        let notation = self.chat_format.notation;
        let mut ahead = self.input.lookahead();
        let prefix = call_prefix::call(&mut ahead, notation, announced, &self.tools)?;
        let length = ahead.at;
        Some(match prefix {
            CallPrefix::NoCall => self.no_call(opener),
            CallPrefix::Name { name, in_object } => {
                self.input.take(length);
                self.call(name, in_object)
            }
            CallPrefix::Object => {
                self.input.pin();
                self.input.take(length);
                State::Object { reader: Some(JsonReader::new(notation)), json: String::new(), announced }
            }
        })
    }

    /// Starts a call whose arguments come next.
    fn call(&mut self, name: String, in_object: bool) -> State {
        let notation = self.chat_format.notation;
        let reader = match notation.arguments {
            Arguments::Elements(elements) if !in_object => {
                Reader::Elements(Box::new(ElementReader::new(notation, elements, self.tools.signature(&name))))
            }
            _ if in_object => Reader::Json(JsonReader::new(notation).inside_call(self.tools.signature(&name))),
            _ => Reader::Json(JsonReader::new(notation)),
        };
        self.output.call(name);
        State::Arguments { reader, in_object }
    }

    fn object(&mut self) -> Option<State> {
        let State::Object { reader, json, announced } = &mut self.state else { return None };
        if let Some(reading) = reader {
            self.is_abandoned = reading.read(&mut self.input, json)? == Ending::Abandoned;
            *reader = None;
        }
        let close = self.chat_format.notation.call.close.trim();
        let is_marked = *announced || close.is_empty() || self.input.lookahead().sees(&[close])?;
        let call = call_prefix::whole_object(json, *announced, &self.tools).filter(|_| is_marked);
        let written = self.input.unpin();
        let Some(Call { name, arguments }) = call else {
            self.text(&written);
            return Some(State::Text);
        };
        self.output.call(name);
        self.output.arguments(arguments);
        Some(self.end_call(true))
    }

    fn arguments(&mut self) -> Option<State> {
        let State::Arguments { reader, in_object } = &mut self.state else { return None };
        let in_object = *in_object;
        let mut json = String::new();
        let ending = match reader {
            Reader::Json(reader) => reader.read(&mut self.input, &mut json),
            Reader::Elements(reader) => reader.read(&mut self.input, &mut json),
            Reader::BareString => {
                let (text, mark) = self.input.before(self.chat_format.notation.header_marks);
                let has_ended = mark.is_some() || self.input.is_finished();
                json = escaped(&text) + if has_ended { "\"}" } else { "" };
                has_ended.then_some(Ending::Closed)
            }
        };
        self.output.arguments(json);
        self.is_abandoned = ending? == Ending::Abandoned;
        Some(self.end_call(in_object))
    }

    fn end_call(&mut self, in_object: bool) -> State {
        if self.one_call {
            self.output.stop(None);
        }
        self.markdown = MarkdownState::default();
        self.pending_close = self.chat_format.notation.call.close.trim();
        State::Tail { in_object, is_closed: false }
    }

    fn tail(&mut self, in_object: bool, is_closed: bool) -> Option<State> {
        let Notation { section, call, function, arguments, .. } = self.chat_format.notation;
        self.input.take_space();
        let ahead = self.input.lookahead();
        if in_object && !is_closed {
            let mut ahead = ahead;
            if ahead.sees(&["{"])? {
                return Some(State::CallPrefix {
                    opener: "{",
                    announced: !self.pending_close.is_empty() || !section.close.is_empty(),
                });
            } else if call_prefix::trailing_entry(&mut ahead)? {
                self.input.take(ahead.at);
                return Some(State::Tail { in_object, is_closed });
            }
        }
        if !is_closed && matches!(arguments, Arguments::Elements(_)) && ahead.sees(&[function.unquoted().open])? {
            return Some(State::CallPrefix { opener: "", announced: true });
        }
        let closers = [call.close.trim(), section.close.trim()];
        let inner = [function.close.trim(), "}", "]", ",", ";"];
        let marks = [&closers[..], if is_closed { &[] } else { &inner }].concat();
        let Some(mark) = self.input.peek(&marks)? else { return Some(State::Text) };
        self.input.take(mark.len());
        if mark == self.pending_close {
            self.pending_close = "";
        }
        Some(State::Tail { in_object, is_closed: is_closed || closers.contains(&mark) })
    }
}
