//! Calls that a model writes inside its reasoning.
//!
//! A model may make its call without closing its reasoning, and it may as well think aloud about one. The two differ
//! only in what follows, so the text waits here until that shows.

use super::call_prefix::Call;
use super::tool_set::ToolSet;
use super::{Piece, ReplyParser};

/// Reasoning from a call's opener on, which has been nothing but calls so far.
#[derive(Clone, Debug)]
pub(super) struct TentativeCalls {
    pub text: String,
    /// Reads the text as if it were the answer.
    parser: ReplyParser,
    tools: ToolSet,
    calls: Vec<Call>,
}

impl TentativeCalls {
    pub fn new(parser: ReplyParser, tools: ToolSet) -> Self {
        Self { text: String::new(), parser, tools, calls: Vec::new() }
    }

    /// Adds `text` and returns true, unless it shows that the calls were a mention.
    pub fn push(&mut self, text: &str) -> bool {
        let pieces = self.parser.push(text);
        let goes_on = self.are_calls(&pieces);
        self.text += if goes_on { text } else { "" };
        goes_on
    }

    /// Whether the text has calls, all of them whole, now that the reply has ended.
    pub fn ends_whole(&mut self) -> bool {
        let pieces = self.parser.finish();
        self.are_calls(&pieces)
            && !self.calls.is_empty()
            && self.parser.has_whole_calls()
            && self.calls.iter().all(|call| self.tools.allows_unchecked(&call.name, &call.arguments))
    }

    fn are_calls(&mut self, pieces: &[Piece]) -> bool {
        pieces.iter().all(|piece| match (piece, self.calls.last_mut()) {
            (Piece::Call(name), _) => {
                self.calls.push(Call { name: name.clone(), arguments: String::new() });
                self.tools.names().any(|allowed| allowed == name)
            }
            (Piece::Arguments(json), Some(call)) => {
                call.arguments += json;
                true
            }
            _ => false,
        })
    }
}
