//! Messages to a prompt.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use crate::chat::history::{self, Tolerance};
use crate::chat::{Dialect, Opening, Prefill, rules};
use crate::jinja::Jinja;
use crate::{Conversation, Error, Message, Prompt, ReplyParser, Tokenizer};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// A Jinja chat template, ready to render.
pub struct ChatTemplate {
    source: String,
    jinja: Jinja,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
    dialect: Dialect,
    tolerance: OnceLock<Tolerance>,
    /// The template named `tool_use`, which takes over where there are tools, as in transformers.
    for_tools: Option<Box<Self>>,
}

/// All of a prompt that comes from outside.
struct Input {
    variables: Value,
    /// The reasoning and the text that the reply starts with, if they are given.
    reply: Value,
}

impl ChatTemplate {
    /// The template that came with `tokenizer`'s model.
    pub fn of_model(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let source = tokenizer.template.as_deref().filter(|source| !source.trim().is_empty());
        let for_tools = tokenizer.tool_template.as_deref().map(|source| Self::new(source, tokenizer)).transpose()?;
        Ok(Self { for_tools: for_tools.map(Box::new), ..Self::new(source.ok_or(Error::NoTemplate)?, tokenizer)? })
    }

    /// The template in `source`, with `tokenizer`'s special tokens.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let roles = tokenizer.roles;
        let named = [
            ("bos_token", roles.bos),
            ("eos_token", roles.eos),
            ("unk_token", roles.unknown),
            ("pad_token", roles.padding),
        ];
        let special_tokens =
            named.into_iter().filter_map(|(name, id)| Some((name.into(), tokenizer.decode(&[id?]).into()))).collect();
        let (jinja, dialect) = (Jinja::compile(source)?, Dialect::of(source));
        Ok(Self { source: source.into(), jinja, special_tokens, dialect, tolerance: OnceLock::new(), for_tools: None })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt's text, up to where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let conversation = Conversation { messages: messages.to_vec(), ..Conversation::default() };
        Ok(self.text(&self.input(&conversation)?)?.0)
    }

    /// The ids of a [`prompt`](Self::prompt) that has nothing but messages.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>, Error> {
        Ok(self.prompt(tokenizer, &Conversation { messages: messages.to_vec(), ..Conversation::default() })?.ids)
    }

    /// Only the template can write control tokens: where the conversation spells one, it stays text. The template
    /// alone decides on a BOS. Roles and tools that it has no place for are put into other messages' text.
    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        self.prompt_within(tokenizer, conversation, usize::MAX)
    }

    /// The same, but fails with [`Error::Memory`] if tokenizing would hold more than `memory` bytes.
    pub fn prompt_within(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        memory: usize,
    ) -> Result<Prompt, Error> {
        if let Some(template) = self.for_tools.as_ref().filter(|_| !conversation.tools.is_empty()) {
            return template.prompt_within(tokenizer, conversation, memory);
        }
        let input = self.input(conversation)?;
        let (text, opening) = self.text(&input)?;
        let (grammar, enforced) = rules::grammar(tokenizer, self.dialect, opening, conversation)?;
        Ok(Prompt {
            grammar,
            ids: self.ids(tokenizer, input, &text, memory)?,
            parser: ReplyParser::new(self.dialect, opening, conversation, &enforced),
        })
    }

    fn input(&self, conversation: &Conversation) -> Result<Input, Error> {
        let Conversation { messages, tools, variables, continues, .. } = conversation;
        let (messages, reply) = messages.split_at(messages.len().saturating_sub(usize::from(*continues)));
        if messages.is_empty() {
            return Err(Error::Refused("there are none".into()));
        }
        let render = |messages| self.run(&json!({"messages": messages, "tools": null})).ok();
        let tolerance = *self.tolerance.get_or_init(|| Tolerance::of(render));
        let mut variables = Value::Object(variables.clone());
        // gpt-oss always reasons.
        if self.dialect.is_harmony() && variables["enable_thinking"] == false && variables["reasoning_effort"].is_null()
        {
            variables["reasoning_effort"] = "low".into();
        }
        variables["messages"] = history::messages(messages, tools, self.dialect, tolerance).into();
        variables["tools"] =
            (self.dialect.lists_tools && !tools.is_empty()).then(|| history::tools(tools, self.dialect)).into();
        Ok(Input { variables, reply: reply.first().map(|reply| json!([reply.reasoning, reply.content])).into() })
    }

    fn run(&self, variables: &Value) -> Result<String, Error> {
        let mut own = self.special_tokens.clone();
        own.insert("add_generation_prompt".into(), true.into());
        let layers =
            [&json!({"documents": null}), variables, &Value::Object(own)].map(minijinja::Value::from_serialize);
        self.jinja.render(minijinja::value::merge_maps(layers))
    }

    fn text(&self, Input { variables, reply }: &Input) -> Result<(String, Opening), Error> {
        let mut text = self.run(&self.dialect.with_calls_as_text(variables))?;
        let prefill = reply[0].as_str().zip(reply[1].as_str());
        let prefill = prefill.map(|(reasoning, content)| Prefill { reasoning, content });
        let opening = self.dialect.open_reply(&mut text, variables["enable_thinking"] != false, prefill);
        Ok((text, opening))
    }

    fn ids(&self, tokenizer: &Tokenizer, mut input: Input, prompt: &str, memory: usize) -> Result<Vec<u32>, Error> {
        let in_prompt: HashSet<_> = tokenizer.controls.find_overlapping_iter(prompt).map(|it| it.pattern()).collect();
        // Where `text` spells a control token that the template lets through.
        let starts = |text: &str| -> HashSet<usize> {
            let found = tokenizer.controls.find_overlapping_iter(text);
            found.filter(|found| in_prompt.contains(&found.pattern())).map(|found| found.start()).collect()
        };
        let mut firsts = BTreeSet::new();
        input.each_text(&mut |text| firsts.extend(starts(text).into_iter().filter_map(|at| text[at..].chars().next())));
        if firsts.is_empty() {
            return tokenizer.encode_within(prompt, memory);
        }

        // Each such spelling goes through the template with a stand-in for its first character. The tokenizer puts
        // the character back after it has looked for control tokens, so that words are cut where they always are.
        let taken: HashSet<char> = prompt.chars().filter(|character| PRIVATE_USE.contains(character)).collect();
        let stand_ins: HashMap<char, char> =
            firsts.iter().copied().zip(PRIVATE_USE.filter(|character| !taken.contains(character))).collect();
        if stand_ins.len() < firsts.len() {
            return Err(Error::Refused("they spell a control token, and use every private-use character".into()));
        }
        input.each_text(&mut |text| {
            let starts = starts(text);
            let disguised = text.char_indices().map(|(at, character)| match stand_ins.get(&character) {
                Some(&stand_in) if starts.contains(&at) => stand_in,
                _ => character,
            });
            *text = disguised.collect();
        });
        let originals = stand_ins.iter().map(|(&original, &stand_in)| (stand_in, original)).collect();
        tokenizer.cutter.encode_within(&self.text(&input)?.0, &originals, memory)
    }
}

impl Input {
    /// Visits every string, keys too.
    fn each_text(&mut self, visit: &mut dyn FnMut(&mut String)) {
        fn walk(value: &mut Value, visit: &mut dyn FnMut(&mut String)) {
            match value {
                Value::String(text) => visit(text),
                Value::Array(items) => items.iter_mut().for_each(|item| walk(item, visit)),
                Value::Object(fields) => {
                    for (mut key, mut value) in std::mem::take(fields) {
                        visit(&mut key);
                        walk(&mut value, visit);
                        fields.insert(key, value);
                    }
                }
                _ => {}
            }
        }
        walk(&mut self.variables, visit);
        walk(&mut self.reply, visit);
    }
}
