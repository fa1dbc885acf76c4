//! The tools that a reply may call, as its parser needs them.

use std::sync::{Arc, OnceLock};

use super::Tool;
use super::notation::Notation;
use super::signature::Signature;
use super::validation::is_valid;

/// The tools of one reply. Clones share them.
#[derive(Clone, Debug, Default)]
pub(super) struct ToolSet(Arc<[Entry]>);

#[derive(Debug)]
struct Entry {
    tool: Tool,
    /// Whether a call counts when its marks are missing. A call of a strict tool must have been held to its schema.
    may_lack_marks: bool,
    /// Unless a grammar has needed the signature, it is made for the first call.
    signature: OnceLock<Signature>,
}

impl ToolSet {
    /// `enforced` has the signature of each tool whose calls a grammar holds to one.
    pub fn new(notation: &Notation, tools: &[Tool], enforced: &[Option<Signature>]) -> Self {
        let checks_bare_calls = notation.is_unmarked() || notation.bare_tags().next().is_some();
        let entry = |(tool, signature): (&Tool, &Option<Signature>)| Entry {
            tool: tool.clone(),
            may_lack_marks: tool.allowed && (checks_bare_calls || !tool.strict),
            signature: signature.clone().map(OnceLock::from).unwrap_or_default(),
        };
        Self(tools.iter().zip(enforced).map(entry).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of the tools that may be called.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|entry| entry.tool.allowed).map(|entry| entry.tool.name())
    }

    /// Whether this name makes a call of text that lacks a call's marks.
    pub fn knows(&self, name: &str) -> bool {
        self.find(name).is_some_and(|entry| entry.may_lack_marks)
    }

    /// Whether a call that no grammar has checked may stand.
    pub fn allows_unchecked(&self, name: &str, arguments: &str) -> bool {
        let is_sound = |tool: &Tool| !tool.strict || is_valid(&self.signature(name), arguments);
        self.find(name).is_some_and(|entry| entry.tool.allowed && is_sound(&entry.tool))
    }

    pub fn signature(&self, name: &str) -> Signature {
        let of_entry = |entry: &Entry| entry.signature.get_or_init(|| Signature::of(&entry.tool)).clone();
        self.find(name).map(of_entry).unwrap_or_default()
    }

    fn find(&self, name: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.tool.name() == name)
    }
}
