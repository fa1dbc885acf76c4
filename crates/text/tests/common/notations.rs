//! How each family writes its reasoning and its calls.

use std::sync::LazyLock;

use outcore_text::{ChatTemplate, Conversation, Message, Prompt, Tokenizer, Tool};
use serde_json::{Value, json};

use crate::common::reading::{Reply, characters, follows};
use crate::fixtures::*;

pub struct Family {
    /// Its file among llama.cpp's.
    pub template: &'static str,
    /// The marks that are control tokens in its vocabulary, parted by spaces.
    pub controls: &'static str,
    /// What a reply has around its reasoning, if it reasons.
    pub reasoning: [&'static str; 2],
    /// A call of `NAME` with `ARGUMENTS`, as the model writes it.
    pub call: &'static str,
    arguments: fn(&Value) -> String,
}

/// With the spaces that Python puts after commas and colons.
fn spaced_json(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(spaced_json).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let entries = fields.iter().map(|(key, value)| format!("{}: {}", json!(key), spaced_json(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

/// Each argument in this `form`.
fn elements(form: &str, arguments: &Value) -> String {
    let element = |(key, value): (&String, &Value)| {
        let written = value.as_str().map_or(spaced_json(value), String::from);
        form.replace("KEY", key).replace("IS_STRING", &value.is_string().to_string()).replace("VALUE", &written)
    };
    arguments.as_object().unwrap().iter().map(element).collect()
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let mut entries: Vec<_> = fields.iter().map(|(key, value)| format!("{key}:{}", gemma(value))).collect();
            entries.sort();
            format!("{{{}}}", entries.join(","))
        }
        other => other.to_string(),
    }
}

pub const HERMES: Family = Family {
    template: "Qwen-Qwen3-0.6B",
    controls: "",
    reasoning: ["<think>\n", "\n</think>\n\n"],
    call: "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ARGUMENTS}\n</tool_call>",
    arguments: spaced_json,
};
pub const QWEN_XML: Family = Family {
    template: "Qwen3.5-4B",
    controls: "",
    reasoning: ["", "\n</think>\n\n"],
    call: "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    arguments: |all| elements("<parameter=KEY>\nVALUE\n</parameter>\n", all),
};
pub const QWEN_CODER: Family = Family { template: "Qwen3-Coder", reasoning: ["", ""], ..QWEN_XML };
pub const HARMONY: Family = Family {
    template: "openai-gpt-oss-120b",
    controls: "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|return|> <|call|>",
    reasoning: ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"],
    call: "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    arguments: spaced_json,
};
pub const GEMMA: Family = Family {
    template: "google-gemma-4-31B-it",
    controls: "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
    reasoning: ["<|channel>thought\n", "<channel|>"],
    call: "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    arguments: gemma,
};
pub const LLAMA: Family = Family {
    template: "meta-llama-Llama-3.1-8B-Instruct",
    controls: "<|python_tag|>",
    reasoning: ["", ""],
    call: "{\"name\": \"NAME\", \"parameters\": ARGUMENTS}",
    arguments: spaced_json,
};
pub const MINISTRAL: Family = Family {
    template: "mistralai-Ministral-3-14B-Reasoning-2512",
    controls: "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    reasoning: ["[THINK]", "[/THINK]"],
    call: "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    arguments: spaced_json,
};
const MISTRAL_SMALL: Family = Family {
    template: "Mistral-Small-3.2-24B-Instruct-2506",
    reasoning: ["", ""],
    call: "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]ARGUMENTS",
    ..MINISTRAL
};
pub const NEMO: Family = Family {
    template: "mistralai-Mistral-Nemo-Instruct-2407",
    call: "[TOOL_CALLS][{\"name\": \"NAME\", \"arguments\": ARGUMENTS, \"id\": \"a1b2c3d4e\"}]",
    ..MISTRAL_SMALL
};
pub const GRANITE_3: Family = Family {
    template: "ibm-granite-granite-3.3-2B-Instruct",
    controls: "<|tool_call|>",
    reasoning: ["<think>", "</think>"],
    call: "<|tool_call|>[{\"name\": \"NAME\", \"arguments\": ARGUMENTS}]",
    arguments: spaced_json,
};
pub const R1: Family = Family {
    template: "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    controls: "",
    reasoning: ["", "\n</think>\n\n"],
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```\
        <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    arguments: spaced_json,
};
pub const NEMOTRON: Family =
    Family { template: "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", reasoning: ["", "\n</think>\n"], ..QWEN_XML };
pub const DEEPSEEK_V3_1: Family = Family {
    template: "deepseek-ai-DeepSeek-V3.1",
    controls: "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
    reasoning: ["", "</think>"],
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    arguments: spaced_json,
};
pub const DEEPSEEK_V4: Family = Family {
    template: "deepseek-ai-DeepSeek-V4-Flash-0731",
    controls: "",
    reasoning: ["", "</think>"],
    call: "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"NAME\">\nARGUMENTS</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    arguments: |all| elements("<｜DSML｜parameter name=\"KEY\" string=\"IS_STRING\">VALUE</｜DSML｜parameter>\n", all),
};
/// With a control token in the middle of each mark.
pub const DEEPSEEK_V3_2: Family = Family {
    template: "deepseek-ai-DeepSeek-V3.2",
    controls: "｜DSML｜",
    call: "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"NAME\">\nARGUMENTS</｜DSML｜invoke>\n\
        </｜DSML｜function_calls>",
    ..DEEPSEEK_V4
};
pub const GLM_4_6: Family = Family {
    template: "GLM-4.6",
    controls: "",
    reasoning: ["\n<think>", "</think>"],
    call: "\n<tool_call>NAME\nARGUMENTS</tool_call>",
    arguments: |all| elements("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n", all),
};
pub const GLM_4_7: Family = Family {
    template: "GLM-4.7-Flash",
    controls: "",
    reasoning: ["", "</think>"],
    call: "<tool_call>NAMEARGUMENTS</tool_call>",
    arguments: |all| elements("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", all),
};
pub const LAGUNA_XS: Family = Family { template: "poolside-Laguna-XS.2", reasoning: ["", "\n</think>"], ..GLM_4_6 };
const LAGUNA_S: Family = Family { template: "poolside-Laguna-S-2.1", ..GLM_4_7 };
pub const KIMI: Family = Family {
    template: "Kimi-K2-Thinking",
    controls: "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> \
        <|tool_calls_section_end|>",
    reasoning: ["<think>", "</think>"],
    call: "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS\
        <|tool_call_end|><|tool_calls_section_end|>",
    arguments: spaced_json,
};
pub const MINIMAX: Family = Family {
    template: "MiniMax-M2",
    controls: "",
    reasoning: ["", "\n</think>\n\n"],
    call: "<minimax:tool_call>\n<invoke name=\"NAME\">\nARGUMENTS</invoke>\n</minimax:tool_call>",
    arguments: |all| elements("<parameter name=\"KEY\">VALUE</parameter>\n", all),
};
pub const MUSE: Family = Family {
    template: "muse-glimmer",
    controls: "<|start|> <|message|> <|eom|> <|eot|>",
    reasoning: [" to=self<|message|>", "<|eom|><|start|>assistant"],
    call: " to=NAME<|message|><atem:function_calls>\n<atem:invoke name=\"NAME\">\nARGUMENTS</atem:invoke>\n\
        </atem:function_calls>",
    arguments: |all| elements("<atem:parameter name=\"KEY\">VALUE</atem:parameter>\n", all),
};
pub const FAMILIES: [&Family; 22] = [
    &HERMES,
    &QWEN_XML,
    &QWEN_CODER,
    &HARMONY,
    &GEMMA,
    &LLAMA,
    &MINISTRAL,
    &MISTRAL_SMALL,
    &NEMO,
    &GRANITE_3,
    &R1,
    &NEMOTRON,
    &DEEPSEEK_V3_1,
    &DEEPSEEK_V3_2,
    &DEEPSEEK_V4,
    &GLM_4_6,
    &GLM_4_7,
    &LAGUNA_XS,
    &LAGUNA_S,
    &KIMI,
    &MINIMAX,
    &MUSE,
];

/// A family's template and tokenizer, ready to use.
pub struct Model {
    template: ChatTemplate,
    pub tokenizer: Tokenizer,
}

impl Model {
    pub fn prompt(&self, conversation: &Conversation) -> Prompt {
        self.template.prompt(&self.tokenizer, conversation).unwrap()
    }

    pub fn allows(&self, conversation: &Conversation, reply: &str) -> bool {
        follows(&self.prompt(conversation), &self.tokenizer, reply)
    }

    /// Streamed and whole, which must agree.
    pub fn read(&self, conversation: &Conversation, reply: &str) -> Reply {
        let parser = self.prompt(conversation).parser;
        let whole = Reply::read(parser.clone(), [reply], false);
        assert_eq!(Reply::read(parser, characters(reply), false), whole, "{reply}");
        whole
    }
}

impl Family {
    pub fn model(&self) -> Model {
        let fixture = Fixture::family("qwen35");
        fixture.add_controls(self.controls);
        fixture.edit("tokenizer_config.json", |json| json["bos_token"] = "<|endoftext|>".into());
        self.model_with(load(fixture.folder()).unwrap())
    }

    pub fn model_with(&self, tokenizer: Tokenizer) -> Model {
        Model { template: ChatTemplate::new(&template_source(self), &tokenizer).unwrap(), tokenizer }
    }

    pub fn call(&self, name: &str, arguments: &Value) -> String {
        self.call.replace("NAME", name).replace("ARGUMENTS", &(self.arguments)(arguments))
    }

    pub fn reasons(&self) -> bool {
        !self.reasoning[1].is_empty()
    }

    /// A reply that has `rest` after any reasoning.
    pub fn reply(&self, rest: &str) -> String {
        let [open, close] = self.reasoning;
        format!("{open}{}{close}{rest}", if self.reasons() { "Hm." } else { "" })
    }

    pub fn answer(&self, text: &str) -> String {
        self.reply(&format!("{}{text}", self.answer_header().unwrap_or_default()))
    }

    pub fn answer_header(&self) -> Option<&'static str> {
        match self.template {
            name if name == HARMONY.template => Some("<|channel|>final<|message|>"),
            name if name == MUSE.template => Some(" to=user<|message|>"),
            _ => None,
        }
    }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    let function = json!({"name": name, "description": "Tells.", "parameters": parameters});
    Tool { function: function.as_object().unwrap().clone(), strict: false, allowed: true }
}

pub fn offering(tools: Vec<Tool>) -> Conversation {
    let variables = json!({"enable_thinking": true}).as_object().unwrap().clone();
    Conversation { messages: vec![Message::new("user", "hi")], tools, variables, ..Conversation::default() }
}

pub fn conversation() -> Conversation {
    let stop = json!({"type": "object", "properties": {"at": {"enum": ["dawn", "12"]}}, "required": ["at"]});
    let properties = json!({
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
        "port": {"$ref": "#/$defs/name"},
        "stops": {"type": "array", "items": stop, "maxItems": 2},
    });
    let definitions = json!({"name": {"type": "string"}});
    let tide = json!({"type": "object", "properties": properties, "required": ["days"], "$defs": definitions});
    let patch = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    offering(vec![tool("tide", tide), tool("patch", patch)])
}

pub static ARGUMENTS: LazyLock<Value> = LazyLock::new(|| json!({"days": 2, "port": "75001", "stops": [{"at": "12"}]}));
