//! Collects a reply's pieces. It drops the white space around marks, and ends the text at a stop string.

use std::sync::Arc;

use super::scanner::{End, Scanner};

/// A part of a reply. However the reply's text is cut, the pieces are the same once neighbours of one kind are joined.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// Starts a call of the tool with this name.
    Call(String),
    /// More of the last call's arguments, which add up to a JSON object unless a limit cuts the reply short.
    Arguments(String),
    /// The reply should end here: at this stop string, or after the one call that it may make. Nothing follows.
    Stop(Option<String>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Output {
    pub pieces: Vec<Piece>,
    /// The stop strings, from the shortest to the longest.
    pub stops: Arc<[String]>,
    pub is_stopped: bool,
    pub reasoning_space: Space,
    pub text_space: Space,
    /// Whether any text has come.
    pub has_text: bool,
    /// Text that may be the start of a stop string.
    stop_buffer: Scanner,
}

/// White space next to a mark is no part of the reply.
#[derive(Clone, Debug, Default)]
pub(super) enum Space {
    /// A mark came last, so what comes now is dropped.
    #[default]
    Dropped,
    /// This white space is dropped if a mark comes next.
    Held(String),
}

impl Space {
    pub const KEPT: Self = Self::Held(String::new());

    /// What is certain once `text` has come. White space at its end waits if a mark `may_follow`.
    fn pass(&mut self, text: &str, may_follow: bool) -> String {
        let text = if matches!(self, Self::Dropped) { text.trim_start() } else { text };
        let (body, space) = text.split_at(if may_follow { text.trim_end().len() } else { text.len() });
        match self {
            Self::Held(held) if body.is_empty() => *held += space,
            Self::Held(held) => return std::mem::replace(held, space.into()) + body,
            Self::Dropped if body.is_empty() => {}
            Self::Dropped => *self = Self::Held(space.into()),
        }
        body.into()
    }
}

impl Output {
    pub fn reasoning(&mut self, text: &str) {
        let text = self.reasoning_space.pass(text, true);
        self.emit(Piece::Reasoning, text);
    }

    pub fn text(&mut self, text: &str, call_may_follow: bool) {
        let text = self.text_space.pass(text, call_may_follow);
        self.has_text |= !text.trim().is_empty();
        self.stop_buffer.push(&text);
        self.look_for_stop();
    }

    pub fn call(&mut self, name: String) {
        self.text_space = Space::Dropped;
        self.end_text();
        self.emit(Piece::Call, name);
    }

    pub fn arguments(&mut self, json: String) {
        self.emit(Piece::Arguments, json);
    }

    /// Passes on all text that has been held back.
    pub fn end_text(&mut self) {
        if let Space::Held(space) = &mut self.text_space {
            self.stop_buffer.push(&std::mem::take(space));
        }
        self.stop_buffer.set_end(End::Finished);
        self.look_for_stop();
        self.stop_buffer = Scanner::default();
    }

    pub fn stop(&mut self, at: Option<String>) {
        if !std::mem::replace(&mut self.is_stopped, true) {
            self.pieces.push(Piece::Stop(at));
        }
    }

    fn look_for_stop(&mut self) {
        let stops = self.stops.clone();
        let (text, stop) = self.stop_buffer.until(&stops.iter().map(String::as_str).collect::<Vec<_>>());
        self.emit(Piece::Text, text);
        if let Some(stop) = stop {
            self.stop(Some(stop.into()));
        }
    }

    fn emit(&mut self, kind: fn(String) -> Piece, text: String) {
        if !text.is_empty() && !self.is_stopped {
            self.pieces.push(kind(text));
        }
    }
}
