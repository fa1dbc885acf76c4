//! How each family writes reasoning and calls. The parser, the grammar and the prompt all follow these descriptions.
//!
//! Marks are given with the white space that the family's template puts around them. A grammar writes them exactly so,
//! and the parser takes them with any white space.

/// What is written before something, and after it. Either may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    pub open: &'static str,
    pub close: &'static str,
}

const fn marks(open: &'static str, close: &'static str) -> Marks {
    Marks { open, close }
}

const UNMARKED: Marks = marks("", "");

/// How a call's arguments are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arguments {
    /// The arguments are a JSON object.
    Json,
    /// The arguments are an object with bare keys in alphabetical order, and with this mark on both sides of a string.
    Quoted(&'static str),
    /// Each argument is a key and a value. Strings are bare, so only the tool's schema tells `1` from `"1"`.
    Elements { key: Marks, value: Marks },
}

/// One family's way to write a reply. Its calls are, with `open` and `close` of each field:
///
/// ```text
/// section( call( function( NAME name_end ARGUMENTS ) ) separator call( … ) )
/// ```
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Notation {
    /// A template whose source has all of these uses this notation.
    pub signs: &'static [&'static str],
    /// The marks around all calls of a reply.
    pub section: Marks,
    /// The marks around each call.
    pub call: Marks,
    /// The marks around a call's name and arguments. If they open with a brace, the call is a JSON object.
    pub function: Marks,
    pub name_end: &'static str,
    pub arguments: Arguments,
    /// The text between two calls. `None` where a turn has one call at most.
    pub separator: Option<&'static str>,
    /// The marks around a call's id of [`ID_LENGTH`] letters and digits. It follows the name, or in a JSON object the
    /// arguments.
    pub id: Option<Marks>,
    /// The marks that announce a call.
    pub openers: &'static [&'static str],
    /// What a call starts with when no mark announces it. That counts only before the name of a tool.
    pub bare_openers: &'static [&'static str],
    /// The family's own marks for reasoning, if it has any. They are control tokens, so they count anywhere in a reply.
    pub reasoning: Option<Reasoning>,
    /// Control tokens that are never a part of the text, wherever a model puts them.
    pub strays: &'static [&'static str],
    /// Whether a reply is a series of messages, each with a header that names its channel and its recipient.
    pub has_headers: bool,
    /// Whether the family's templates have no sound way to write an earlier call, so that it goes into its turn's text.
    pub calls_are_text: bool,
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

/// The marks that, in a notation with headers, end a message or start the next one's header.
pub(super) const HEADER_MARKS: [&str; 5] = ["<|start|>", "<|channel|>", "<|end|>", "<|call|>", "<|return|>"];

/// A notation with no reasoning of its own takes the first of these whose marks are in the template's source.
pub(super) const REASONINGS: [Reasoning; 4] = [
    Reasoning { marks: marks("[THINK]", "[/THINK]"), answer: UNMARKED },
    Reasoning { marks: marks("<think>", "</think>"), answer: marks("<response>", "</response>") },
    Reasoning { marks: marks("<think>\n", "\n</think>\n\n"), answer: UNMARKED },
    Reasoning { marks: marks("Here is my thought process:\n", "\nHere is my response:\n"), answer: UNMARKED },
];

/// A template has the first notation whose signs it shows.
pub(super) const NOTATIONS: [&Notation; 10] = [
    &HARMONY,
    &GEMMA_4,
    &FUNCTION_GEMMA,
    &MISTRAL,
    &MISTRAL_NEMO,
    &DEEPSEEK_R1,
    &GRANITE_3,
    &QWEN_XML,
    &HERMES,
    &LLAMA_3,
];

const PLAIN: Notation = Notation {
    signs: &[],
    section: UNMARKED,
    call: UNMARKED,
    function: UNMARKED,
    name_end: "",
    arguments: Arguments::Json,
    separator: Some(""),
    id: None,
    openers: &[],
    bare_openers: &[],
    reasoning: None,
    strays: &[],
    has_headers: false,
    calls_are_text: false,
};

/// `{"name": "f", "arguments": {"a": 1}}`
const JSON_OBJECT: Notation =
    Notation { function: marks("{\"name\": \"", "}"), name_end: "\", \"arguments\": ", ..PLAIN };

/// The notation of Hermes, and also of Qwen2.5, QwQ and Qwen3, and the one taught to a model whose template knows no
/// tools.
pub(super) const HERMES: Notation = Notation {
    signs: &["<tool_call>", "tools"],
    call: marks("<tool_call>\n", "\n</tool_call>"),
    separator: Some("\n"),
    openers: &["<tool_call>"],
    bare_openers: &["{"],
    ..JSON_OBJECT
};

/// Qwen's notation from Qwen3-Coder on.
const QWEN_XML: Notation = Notation {
    signs: &["<tool_call>", "<function=", "tools"],
    function: marks("<function=", "</function>"),
    name_end: ">\n",
    arguments: Arguments::Elements { key: marks("<parameter=", ">"), value: marks("\n", "\n</parameter>\n") },
    bare_openers: &["<function="],
    ..HERMES
};

/// gpt-oss's notation.
const HARMONY: Notation = Notation {
    signs: &["<|channel|>analysis<|message|>", "<|channel|>final<|message|>"],
    function: marks("<|channel|>commentary to=functions.", ""),
    name_end: " <|constrain|>json<|message|>",
    separator: None,
    reasoning: Some(Reasoning {
        marks: marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer: marks("<|channel|>final<|message|>", ""),
    }),
    strays: &["<|message|>", "<|constrain|>"],
    has_headers: true,
    ..PLAIN
};

const GEMMA_4: Notation = Notation {
    signs: &["<|channel>", "<channel|>"],
    call: marks("<|tool_call>", "<tool_call|>"),
    function: marks("call:", ""),
    arguments: Arguments::Quoted("<|\"|>"),
    openers: &["<|tool_call>"],
    bare_openers: &["call:"],
    reasoning: Some(Reasoning { marks: marks("<|channel>thought\n", "<channel|>"), answer: UNMARKED }),
    strays: &[
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        "<|\"|>",
    ],
    ..PLAIN
};

const FUNCTION_GEMMA: Notation = Notation {
    signs: &["<start_function_call>"],
    call: marks("<start_function_call>", "<end_function_call>"),
    arguments: Arguments::Quoted("<escape>"),
    openers: &["<start_function_call>"],
    reasoning: None,
    strays: &["<end_function_call>", "<start_function_response>"],
    ..GEMMA_4
};

/// The notation of Llama 3.1 to 3.3.
const LLAMA_3: Notation = Notation {
    signs: &["<|start_header_id|>", "ipython", "\"parameters\": "],
    name_end: "\", \"parameters\": ",
    separator: None,
    openers: &["<|python_tag|>"],
    bare_openers: &["{"],
    strays: &["<|python_tag|>"],
    ..JSON_OBJECT
};

/// The notation of Mistral Small 3.2, Devstral, Magistral and Ministral 3.
const MISTRAL: Notation = Notation {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    call: marks("[TOOL_CALLS]", ""),
    name_end: "[ARGS]",
    id: Some(marks("[CALL_ID]", "")),
    openers: &["[TOOL_CALLS]"],
    ..PLAIN
};

/// The notation of Mistral Nemo, of Mistral 7B, and of Small up to 3.1.
const MISTRAL_NEMO: Notation = Notation {
    signs: &["[TOOL_CALLS]"],
    section: marks("[TOOL_CALLS][", "]"),
    separator: Some(", "),
    id: Some(marks(", \"id\": \"", "\"")),
    openers: &["[TOOL_CALLS]"],
    bare_openers: &["[", "{"],
    ..JSON_OBJECT
};

const GRANITE_3: Notation = Notation {
    signs: &["<|start_of_role|>", "<|tool_call|>"],
    section: marks("<|tool_call|>[", "]"),
    separator: Some(", "),
    // Granite 3.1 spells the mark out, without its bars.
    openers: &["<|tool_call|>", "<tool_call>"],
    bare_openers: &["[", "{"],
    calls_are_text: true,
    ..JSON_OBJECT
};

/// The notation of DeepSeek R1 and of its distills.
const DEEPSEEK_R1: Notation = Notation {
    signs: &["<｜tool▁calls▁begin｜>", "```json"],
    section: marks("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call: marks("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    function: marks("function<｜tool▁sep｜>", "\n```"),
    name_end: "\n```json\n",
    separator: Some("\n"),
    openers: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    calls_are_text: true,
    ..PLAIN
};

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
    pub(super) fn malformed_ends(&self, key: Marks, value: Marks) -> MalformedEnds {
        MalformedEnds {
            before_key: [value.close.trim_start(), key.open].concat(),
            before_close: [value.close.trim_start(), self.function.close].concat(),
            unclosed: [self.function.close, self.call.close].concat(),
        }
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

    pub fn header_marks(&self) -> &'static [&'static str] {
        if self.has_headers { &HEADER_MARKS } else { &[] }
    }
}
