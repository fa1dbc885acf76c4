//! Describes how a family writes reasoning and calls. The parser, the grammar and the prompt all follow that.
//!
//! Marks are given with the white space that the family's template puts around them. A grammar writes them exactly so,
//! and the parser takes them with any white space.

use super::instructions::Instructions;

/// What is written before something, and after it. Either may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    pub open: &'static str,
    pub close: &'static str,
}

pub(super) const fn marks(open: &'static str, close: &'static str) -> Marks {
    Marks { open, close }
}

pub(super) const UNMARKED: Marks = marks("", "");

impl Marks {
    /// The marks without the quotation marks next to what they enclose, which a model may leave out.
    pub(super) fn unquoted(self) -> Self {
        marks(self.open.trim_end_matches('"'), self.close.trim_start_matches('"'))
    }
}

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arguments {
    /// The arguments are a JSON object.
    Json,
    /// The arguments are an object with bare keys in alphabetical order, and with this mark on both sides of a string.
    Quoted(&'static str),
    Elements(Elements),
}

/// Each argument is a key and a value. Strings are bare, and other values are JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Elements {
    pub key: Marks,
    pub value: Marks,
    /// Without these marks, only the tool's schema tells `1` from `"1"`.
    pub types: Option<TypeMarks>,
}

/// What closes a key in place of its usual mark, and says how its value is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TypeMarks {
    pub string: &'static str,
    pub json: &'static str,
}

/// A call's id. It follows the name, or in a JSON object the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id {
    pub marks: Marks,
    pub form: IdForm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IdForm {
    /// The id is [`ID_LENGTH`] letters and digits, and may be left out.
    Random,
    /// The id is the number of calls that the conversation has before this one.
    Counter,
}

/// One family's way to write a reply. Its calls are, with `open` and `close` of each field:
///
/// ```text
/// section( recipient( NAME ) call( function( NAME id( ID ) name_end ARGUMENTS ) ) separator … )
/// ```
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Notation {
    /// A template whose source has all of these uses this notation. A line break may be an escape there.
    pub signs: &'static [&'static str],
    /// The marks around all calls of a reply.
    pub section: Marks,
    /// The marks around the tool's name, where a header has that before each call has it again.
    pub recipient: Option<Marks>,
    /// The marks around each call.
    pub call: Marks,
    /// The marks around a call's name and arguments. If they open with a brace, the call is a JSON object.
    pub function: Marks,
    pub name_end: &'static str,
    pub arguments: Arguments,
    /// The text between two calls. `None` where a turn has one call at most.
    pub separator: Option<&'static str>,
    pub id: Option<Id>,
    /// The marks that announce a call.
    pub openers: &'static [&'static str],
    /// What a call starts with when no mark announces it. That counts only before the name of a tool.
    pub bare_openers: &'static [&'static str],
    /// The family's own marks for reasoning, if it has any. They are control tokens, so they count anywhere in a reply.
    pub reasoning: Option<Reasoning>,
    /// The family's own marks for reasoning where they are text, and so open it only at the start of a reply.
    pub think: Option<Marks>,
    /// Control tokens that are never a part of the text, wherever a model puts them.
    pub strays: &'static [&'static str],
    /// Where a reply is a series of messages, each with a header that names its channel or its recipient: the marks
    /// that end a message or start the next one's header.
    pub header_marks: &'static [&'static str],
    /// Whether the family's templates have no sound way to write an earlier call, so that it goes into its turn's text.
    pub calls_are_text: bool,
    /// How a system message tells of the tools where the template does not.
    pub instructions: Instructions,
}

/// How a reply parts its reasoning from its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reasoning {
    pub marks: Marks,
    /// The marks around the answer that follows. Only a notation with headers requires them.
    pub answer: Marks,
}

/// Mistral's templates refuse a call's id of any other length.
pub(crate) const ID_LENGTH: usize = 9;

/// What ends a bare value under a grammar where the model has made a mistake, and its closing mark does not start a
/// line.
#[derive(Clone, Debug)]
pub(super) struct MalformedEnds {
    /// The closing mark, and the mark that opens the next key.
    pub before_key: String,
    /// The closing mark, and the mark that closes the function.
    pub before_close: String,
    /// For a value with no closing mark: the marks that close the function and the call, at the start of a line.
    pub unclosed: String,
}

impl Notation {
    /// `None` where a closing mark needs no line of its own, so that the first one ends the value.
    pub(super) fn malformed_ends(&self, Elements { key, value, .. }: Elements) -> Option<MalformedEnds> {
        value.close.starts_with('\n').then(|| MalformedEnds {
            before_key: [value.close.trim_start(), key.open].concat(),
            before_close: [value.close.trim_start(), self.function.close].concat(),
            unclosed: [self.function.close, self.call.close].concat(),
        })
    }

    /// The marks that end a call's arguments, from the innermost on. Any may be empty.
    pub(super) fn closers(&self) -> [&'static str; 3] {
        [self.function.close, self.call.close, self.section.close].map(str::trim)
    }

    pub(super) fn has_id(&self, form: IdForm) -> bool {
        self.id.is_some_and(|id| id.form == form)
    }

    /// Whether a call is a JSON object that has the name and the arguments.
    pub fn is_json_object(&self) -> bool {
        self.function.open.starts_with('{')
    }

    /// Whether a call starts with no mark at all, as Llama's does.
    pub fn is_unmarked(&self) -> bool {
        self.is_json_object() && self.section.open.is_empty() && self.call.open.is_empty()
    }

    /// The bare openers that are as good as a mark. The others are common in text, so no grammar acts on them.
    pub fn bare_tags(&self) -> impl Iterator<Item = &'static str> {
        self.bare_openers.iter().copied().filter(|opener| opener.starts_with('<'))
    }
}
