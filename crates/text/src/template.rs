//! Messages to a prompt.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use minijinja::{Value, context};

use crate::jinja::Jinja;
use crate::{Error, Message, Tokenizer};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';
/// What opens an answer's reasoning, and what leads on to the answer itself, for gpt-oss and for Gemma 4.
const REASONING: [[&str; 2]; 2] =
    [["<|channel|>analysis<|message|>", "<|channel|>final<|message|>"], ["<|channel>", "<channel|>"]];

/// A Jinja chat template, ready to render.
pub struct ChatTemplate {
    jinja: Jinja,
    /// `bos_token` and its like.
    special_tokens: Value,
    /// The entry of [`REASONING`] that the template knows.
    reasoning: Option<[&'static str; 2]>,
}

impl ChatTemplate {
    /// The template that came with `tokenizer`'s model.
    pub fn of_model(tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::new(tokenizer.template.as_deref().ok_or(Error::NoTemplate)?, tokenizer)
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
            named.into_iter().filter_map(|(name, id)| Some((name, tokenizer.decode(&[id?])))).collect();
        let reasoning = REASONING.into_iter().find(|marks| marks.iter().all(|mark| source.contains(mark)));
        Ok(Self { jinja: Jinja::compile(source)?, special_tokens, reasoning })
    }

    /// The prompt's text, up to where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        self.render_as_given(&self.without_reasoning(messages))
    }

    /// An answer may come back as it was generated. gpt-oss's template would refuse its reasoning, and Gemma 4's
    /// could not drop it once its control tokens were text.
    fn without_reasoning(&self, messages: &[Message]) -> Vec<Message> {
        let answer_only = |message: &Message| match self.reasoning {
            Some([open, close]) if message.role == "assistant" => {
                let said = message.content.split(close).filter_map(|part| part.split(open).next());
                Message::new(&message.role, said.collect::<String>())
            }
            _ => message.clone(),
        };
        messages.iter().map(answer_only).collect()
    }

    fn render_as_given(&self, messages: &[Message]) -> Result<String, Error> {
        if messages.is_empty() {
            return Err(Error::Refused("there are none".into()));
        }
        self.jinja.render(context! {
            messages,
            add_generation_prompt => true,
            tools => (),
            documents => (),
            ..self.special_tokens.clone()
        })
    }

    /// The ids of [`render`](Self::render)'s text, in which only the template can write control tokens: where a
    /// message spells one, it stays text. The template alone decides on a BOS.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let messages = self.without_reasoning(messages);
        let prompt = self.render_as_given(&messages)?;
        let in_prompt: HashSet<_> =
            tokenizer.controls.find_overlapping_iter(&prompt).map(|found| found.pattern()).collect();
        // Where `text` spells a control token that the template lets through.
        let starts = |text: &str| -> HashSet<usize> {
            let found = tokenizer.controls.find_overlapping_iter(text);
            found.filter(|found| in_prompt.contains(&found.pattern())).map(|found| found.start()).collect()
        };
        let firsts: BTreeSet<char> = (messages.iter().flat_map(|message| [&message.role, &message.content]))
            .flat_map(|text| starts(text).into_iter().filter_map(|start| text[start..].chars().next()))
            .collect();
        if firsts.is_empty() {
            return tokenizer.encode(&prompt);
        }

        // Each such spelling goes through the template with a stand-in for its first character. The tokenizer puts
        // the character back after it has looked for control tokens, so that words are cut where they always are.
        let taken: HashSet<char> = prompt.chars().filter(|character| PRIVATE_USE.contains(character)).collect();
        let stand_ins: HashMap<char, char> =
            firsts.iter().copied().zip(PRIVATE_USE.filter(|character| !taken.contains(character))).collect();
        if stand_ins.len() < firsts.len() {
            return Err(Error::Refused("they spell a control token, and use every private-use character".into()));
        }
        let disguise = |text: &str| -> String {
            let starts = starts(text);
            let disguised = text.char_indices().map(|(at, character)| match stand_ins.get(&character) {
                Some(&stand_in) if starts.contains(&at) => stand_in,
                _ => character,
            });
            disguised.collect()
        };
        let disguised: Vec<Message> =
            messages.iter().map(|message| Message::new(disguise(&message.role), disguise(&message.content))).collect();
        let originals = stand_ins.iter().map(|(&original, &stand_in)| (stand_in, original)).collect();
        tokenizer.cutter.encode(&self.render_as_given(&disguised)?, &originals)
    }
}
