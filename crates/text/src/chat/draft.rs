//! Calls that a model writes inside its reasoning.
//!
//! A model may make its call without closing its reasoning, and it may as well think aloud about one. The two differ
//! only in what follows, so the text waits here until that shows.

use super::toolbox::Toolbox;
use super::{Piece, ReplyParser};

/// Reasoning from a call's opener on, which has been nothing but calls so far.
#[derive(Clone, Debug)]
pub(super) struct Draft {
    pub text: String,
    /// Reads the text as if it were the answer.
    parser: ReplyParser,
    tools: Toolbox,
    has_call: bool,
}

impl Draft {
    pub fn new(parser: ReplyParser, tools: Toolbox) -> Self {
        Self { text: String::new(), parser, tools, has_call: false }
    }

    /// Adds `text` and returns true, unless it shows that the calls were a mention.
    pub fn push(&mut self, text: &str) -> bool {
        let pieces = self.parser.push(text);
        let goes_on = self.are_calls(&pieces);
        self.text += if goes_on { text } else { "" };
        goes_on
    }

    /// Whether it has calls, all of them whole, now that the reply has ended.
    pub fn ends_whole(&mut self) -> bool {
        let pieces = self.parser.finish();
        self.are_calls(&pieces) && self.has_call && self.parser.has_whole_calls()
    }

    fn are_calls(&mut self, pieces: &[Piece]) -> bool {
        self.has_call |= pieces.iter().any(|piece| matches!(piece, Piece::Call(_)));
        pieces.iter().all(|piece| match piece {
            Piece::Call(name) => self.tools.allows_unchecked(name),
            other => matches!(other, Piece::Arguments(_)),
        })
    }
}
