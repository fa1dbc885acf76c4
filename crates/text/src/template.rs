//! Messages to a prompt.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use crate::chat::history::{self, HistoryNormalizer, Splices, TemplateCaps};
use crate::chat::{AssistantPrefill, ChatFormat, ReplyStart, rules};
use crate::effort::Efforts;
use crate::jinja::Jinja;
use crate::{Conversation, Error, Message, Prompt, ReplyParser, Tokenizer};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';
const PROBED_TOOL: &str = "Tells the time of high water";

/// A Jinja chat template, ready to render.
pub struct ChatTemplate {
    source: String,
    jinja: Jinja,
    /// The variables that a conversation cannot set: `bos_token` and its like.
    fixed_variables: Value,
    chat_format: ChatFormat,
    caps_without_tools: OnceLock<TemplateCaps>,
    caps_with_tools: OnceLock<TemplateCaps>,
    efforts: OnceLock<Efforts>,
    /// The template named `tool_use`, which takes over where there are tools, as in transformers.
    for_tools: Option<Box<Self>>,
}

/// All of a prompt that comes from outside.
struct Input {
    variables: Value,
    /// The reasoning and the content that the reply starts with, if they are given.
    prefill: Option<Message>,
    splices: Splices,
}

/// A prompt's text, and what it was made from.
struct Rendered {
    input: Input,
    text: String,
    reply_start: ReplyStart,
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
        let special_tokens = tokenizer.special_tokens;
        let named = [
            ("bos_token", special_tokens.bos),
            ("eos_token", special_tokens.eos),
            ("unk_token", special_tokens.unknown),
            ("pad_token", special_tokens.padding),
        ];
        let mut fixed_variables: Map<_, _> =
            named.into_iter().filter_map(|(name, id)| Some((name.into(), tokenizer.decode(&[id?]).into()))).collect();
        fixed_variables.insert("add_generation_prompt".into(), true.into());
        Ok(Self {
            source: source.into(),
            jinja: Jinja::compile(source)?,
            fixed_variables: fixed_variables.into(),
            chat_format: ChatFormat::of(source),
            caps_without_tools: OnceLock::new(),
            caps_with_tools: OnceLock::new(),
            efforts: OnceLock::new(),
            for_tools: None,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt's text, up to where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let conversation = Conversation { messages: messages.to_vec(), ..Conversation::default() };
        Ok(self.rendered(&conversation)?.text)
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

    /// As [`prompt`](Self::prompt), but fails with [`Error::Memory`] if tokenizing would hold more than `memory` bytes.
    pub fn prompt_within(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        memory: usize,
    ) -> Result<Prompt, Error> {
        if let Some(template) = self.for_tools.as_ref().filter(|_| !conversation.tools.is_empty()) {
            return template.prompt_within(tokenizer, conversation, memory);
        }
        let Rendered { input, text, reply_start } = self.rendered(conversation)?;
        let rules::ReplyGrammar { grammar, enforced } =
            rules::grammar(tokenizer, self.chat_format, reply_start, conversation)?;
        Ok(Prompt {
            grammar,
            ids: self.ids(tokenizer, input, &text, memory)?,
            parser: ReplyParser::new(self.chat_format, reply_start, conversation, &enforced),
        })
    }

    /// A template may refuse a conversation for a reason that no probe has shown, or fail on a tool's schema. It then
    /// gets the plainest form of those.
    fn rendered(&self, conversation: &Conversation) -> Result<Rendered, Error> {
        let has_tools = self.chat_format.lists_tools && !conversation.tools.is_empty();
        let mut input = self.input(conversation, self.caps(has_tools))?;
        let mut outcome = self.text(&input);
        if let Err(Error::Refused(_)) = outcome {
            input = self.input(conversation, TemplateCaps::default())?;
            outcome = self.text(&input).or(outcome);
        }
        if outcome.is_err() && history::make_types_plain(&mut input.variables["tools"]) {
            outcome = self.text(&input).or(outcome);
        }
        outcome.map(|(text, reply_start)| Rendered { input, text, reply_start })
    }

    fn caps(&self, with_tools: bool) -> TemplateCaps {
        let caps = if with_tools { &self.caps_with_tools } else { &self.caps_without_tools };
        *caps.get_or_init(|| {
            let parameters = json!({"type": "object", "properties": {}});
            let function = json!({"name": "tide", "description": PROBED_TOOL, "parameters": parameters});
            let tools = with_tools.then(|| json!([{"type": "function", "function": function}]));
            let render = |messages: Value| self.run(&json!({"messages": messages, "tools": tools})).ok();
            // Some templates write the tools into a turn of the user's, and lose them with it.
            let lists = |prompt: &String| prompt.contains(PROBED_TOOL);
            let usually_lists = render(json!([{"role": "user", "content": "When?"}])).as_ref().is_some_and(lists);
            TemplateCaps::of(|messages| render(messages.into()).filter(|prompt| !usually_lists || lists(prompt)))
        })
    }

    fn efforts(&self) -> &Efforts {
        let render = |mut variables: Value| {
            variables["messages"] = json!([{"role": "user", "content": "When is the tide?"}]);
            self.run(&variables).ok()
        };
        self.efforts.get_or_init(|| Efforts::of(&self.source, render))
    }

    fn input(&self, conversation: &Conversation, caps: TemplateCaps) -> Result<Input, Error> {
        let Conversation { messages, tools, variables, continues, .. } = conversation;
        let (messages, reply) = messages.split_at(messages.len().saturating_sub(usize::from(*continues)));
        if messages.is_empty() {
            return Err(Error::Refused("there are none".into()));
        }
        let mut variables = variables.clone();
        self.efforts().fit(&self.source, &mut variables, self.chat_format.has_headers());
        let normalizer = HistoryNormalizer { source: &self.source, chat_format: self.chat_format, caps };
        let (messages, splices) = normalizer.normalize(messages, tools);
        variables.insert("messages".into(), messages.into());
        let tools = (self.chat_format.lists_tools && !tools.is_empty()).then(|| history::tools(tools));
        variables.insert("tools".into(), tools.into());
        let prefill = reply
            .first()
            .map(|reply| Message { reasoning: reply.reasoning.clone(), ..Message::new("assistant", &reply.content) });
        Ok(Input { variables: variables.into(), prefill, splices })
    }

    fn run(&self, variables: &Value) -> Result<String, Error> {
        let defaults = json!({"tools": null, "documents": null});
        self.jinja.render(&[&defaults, &self.chat_format.with_calls_as_text(variables), &self.fixed_variables])
    }

    fn text(&self, Input { variables, prefill, splices }: &Input) -> Result<(String, ReplyStart), Error> {
        let mut text = splices.apply(self.run(variables)?, self.chat_format);
        let prefill =
            prefill.as_ref().map(|Message { reasoning, content, .. }| AssistantPrefill { reasoning, content });
        let reply_start = self.chat_format.open_reply(&mut text, variables["enable_thinking"] != false, prefill);
        Ok((text, reply_start))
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
        tokenizer.text_encoder.encode_within(&self.text(&input)?.0, &originals, memory)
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
        if let Some(prefill) = &mut self.prefill {
            visit(&mut prefill.reasoning);
            visit(&mut prefill.content);
        }
        self.splices.0.iter_mut().for_each(visit);
    }
}
