//! Each family's [`Notation`].

use super::instructions::Instructions;
use super::notation::{Arguments, Elements, Id, IdForm, Marks, Notation, Reasoning, TypeMarks, UNMARKED, marks};

/// A notation with no reasoning of its own takes the first of these whose marks are in the template's source.
pub(super) const REASONINGS: [Reasoning; 4] = [
    Reasoning { marks: marks("[THINK]", "[/THINK]"), answer: UNMARKED },
    Reasoning { marks: marks("<think>", "</think>"), answer: marks("<response>", "</response>") },
    Reasoning { marks: marks("<think>\n", "\n</think>\n\n"), answer: UNMARKED },
    Reasoning { marks: marks("Here is my thought process:\n", "\nHere is my response:\n"), answer: UNMARKED },
];

/// What takes the place of the usual `<think>` where a template closes it so, and never before a blank line.
pub(super) const THINK_ON_LINES: Marks = marks("<think>\n", "\n</think>\n");
const THINK: Marks = marks("<think>", "</think>");

/// A template has the first notation whose signs it shows.
pub(super) const NOTATIONS: [&Notation; 18] = [
    &HARMONY,
    &MUSE,
    &GEMMA_4,
    &FUNCTION_GEMMA,
    &MISTRAL,
    &MISTRAL_NEMO,
    &DEEPSEEK_V3_2,
    &DEEPSEEK_V4,
    &DEEPSEEK_R1,
    &DEEPSEEK_V3_1,
    &KIMI_K2,
    &MINIMAX_M2,
    &GRANITE_3,
    &QWEN_XML,
    &GLM_4_5,
    &GLM_4_7,
    &HERMES,
    &LLAMA_3,
];

const fn elements(key: Marks, value: Marks) -> Arguments {
    Arguments::Elements(Elements { key, value, types: None })
}

const PLAIN: Notation = Notation {
    signs: &[],
    section: UNMARKED,
    recipient: None,
    call: UNMARKED,
    function: UNMARKED,
    name_end: "",
    arguments: Arguments::Json,
    separator: Some(""),
    id: None,
    openers: &[],
    bare_openers: &[],
    reasoning: None,
    think: None,
    strays: &[],
    header_marks: &[],
    calls_are_text: false,
    instructions: Instructions::Generic,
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

/// Qwen's notation from Qwen3-Coder on, which Nemotron 3 has too.
const QWEN_XML: Notation = Notation {
    signs: &["<tool_call>", "<function=", "tools"],
    function: marks("<function=", "</function>"),
    name_end: ">\n",
    arguments: elements(marks("<parameter=", ">"), marks("\n", "\n</parameter>\n")),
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
    header_marks: &["<|start|>", "<|channel|>", "<|end|>", "<|call|>", "<|return|>"],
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
    id: Some(Id { marks: marks("[CALL_ID]", ""), form: IdForm::Random }),
    openers: &["[TOOL_CALLS]"],
    ..PLAIN
};

/// The notation of Mistral Nemo, of Mistral 7B, and of Small up to 3.1.
const MISTRAL_NEMO: Notation = Notation {
    signs: &["[TOOL_CALLS]"],
    section: marks("[TOOL_CALLS][", "]"),
    separator: Some(", "),
    id: Some(Id { marks: marks(", \"id\": \"", "\""), form: IdForm::Random }),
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

/// The notation of DeepSeek V3, of R1 and of its distills.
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

/// The notation of DeepSeek V3.1.
const DEEPSEEK_V3_1: Notation = Notation {
    signs: &["<｜tool▁calls▁begin｜>"],
    function: UNMARKED,
    name_end: "<｜tool▁sep｜>",
    separator: Some(""),
    think: Some(THINK),
    calls_are_text: false,
    instructions: Instructions::DeepSeek,
    ..DEEPSEEK_R1
};

/// DeepSeek V4's notation, DSML.
const DEEPSEEK_V4: Notation = Notation {
    signs: &["｜DSML｜"],
    section: marks("\n\n<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"),
    function: marks("<｜DSML｜invoke name=\"", "</｜DSML｜invoke>"),
    name_end: "\">\n",
    arguments: Arguments::Elements(Elements {
        key: marks("<｜DSML｜parameter name=\"", "\">"),
        value: marks("", "</｜DSML｜parameter>\n"),
        types: Some(TypeMarks { string: "\" string=\"true\">", json: "\" string=\"false\">" }),
    }),
    separator: Some("\n"),
    openers: &["<｜DSML｜tool_calls>"],
    bare_openers: &["<｜DSML｜invoke name="],
    think: Some(THINK),
    ..PLAIN
};

const DEEPSEEK_V3_2: Notation = Notation {
    signs: &["｜DSML｜", "function_calls>"],
    section: marks("\n\n<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"),
    openers: &["<｜DSML｜function_calls>"],
    ..DEEPSEEK_V4
};

/// The notation of GLM from 4.7 on, and of Laguna S.
const GLM_4_7: Notation = Notation {
    signs: &["<tool_call>", "<arg_key>"],
    call: marks("<tool_call>", "</tool_call>"),
    arguments: elements(marks("<arg_key>", "</arg_key>"), marks("<arg_value>", "</arg_value>")),
    openers: &["<tool_call>"],
    think: Some(THINK),
    ..PLAIN
};

/// The notation of GLM-4.5 and 4.6, and of Laguna XS.
const GLM_4_5: Notation = Notation {
    signs: &["<tool_call>", "</arg_key>\n"],
    call: marks("\n<tool_call>", "</tool_call>"),
    name_end: "\n",
    arguments: elements(marks("<arg_key>", "</arg_key>"), marks("\n<arg_value>", "</arg_value>\n")),
    think: Some(marks("\n<think>", "</think>")),
    ..GLM_4_7
};

const KIMI_K2: Notation = Notation {
    signs: &["<|tool_calls_section_begin|>"],
    section: marks("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call: marks("<|tool_call_begin|>", "<|tool_call_end|>"),
    function: marks("functions.", ""),
    name_end: "<|tool_call_argument_begin|>",
    id: Some(Id { marks: marks(":", ""), form: IdForm::Counter }),
    openers: &["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
    think: Some(THINK),
    ..PLAIN
};

const MINIMAX_M2: Notation = Notation {
    signs: &["<minimax:tool_call>"],
    section: marks("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
    function: marks("<invoke name=\"", "</invoke>"),
    name_end: "\">\n",
    arguments: elements(marks("<parameter name=\"", "\">"), marks("", "</parameter>\n")),
    separator: Some("\n"),
    openers: &["<minimax:tool_call>"],
    bare_openers: &["<invoke name="],
    ..PLAIN
};

/// Muse Glimmer's notation, ATEM. It has no openers, since only a message to a tool is a call.
const MUSE: Notation = Notation {
    signs: &["<atem:function_calls>", "to=self"],
    recipient: Some(marks(" to=", "<|message|>")),
    call: marks("<atem:function_calls>\n", "\n</atem:function_calls>"),
    function: marks("<atem:invoke name=\"", "</atem:invoke>"),
    name_end: "\">\n",
    arguments: elements(marks("<atem:parameter name=\"", "\">"), marks("", "</atem:parameter>\n")),
    separator: Some("<|eom|><|start|>assistant"),
    reasoning: Some(Reasoning {
        marks: marks(" to=self<|message|>", "<|eom|><|start|>assistant"),
        answer: marks(" to=user<|message|>", ""),
    }),
    strays: &["<|message|>"],
    header_marks: &["<|start|>", "<|eom|>", "<|eot|>"],
    ..PLAIN
};
