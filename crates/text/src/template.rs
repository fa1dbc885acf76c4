//! Messages to a prompt.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use minijinja::{Value, context};

use crate::jinja::Jinja;
use crate::{Error, Message, Tokenizer};

const PRIVATE_USE: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

/// A Jinja chat template, ready to render.
pub struct ChatTemplate {
    jinja: Jinja,
    /// `bos_token` and its like.
    special_tokens: Value,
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
        Ok(Self { jinja: Jinja::compile(source)?, special_tokens })
    }

    /// The prompt's text, up to where the assistant's next answer starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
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
        let prompt = self.render(messages)?;
        let texts = || messages.iter().flat_map(|message| [&message.role, &message.content]);
        let spelled: Vec<&str> = (tokenizer.controls.iter().map(String::as_str))
            .filter(|&control| prompt.contains(control) && texts().any(|text| text.contains(control)))
            .collect();
        if spelled.is_empty() {
            return tokenizer.encode(&prompt);
        }

        // Each such spelling goes through the template with a stand-in for its first character. The tokenizer puts
        // the character back after it has looked for control tokens, so that words are cut where they always are.
        let taken: HashSet<char> = prompt.chars().filter(|character| PRIVATE_USE.contains(character)).collect();
        let firsts: BTreeSet<char> = spelled.iter().filter_map(|control| control.chars().next()).collect();
        let stand_ins: HashMap<char, char> =
            firsts.iter().copied().zip(PRIVATE_USE.filter(|character| !taken.contains(character))).collect();
        if stand_ins.len() < firsts.len() {
            return Err(Error::Refused("they spell a control token, and use every private-use character".into()));
        }
        let disguise = |text: &str| -> String {
            let disguised = text.char_indices().map(|(at, character)| match stand_ins.get(&character) {
                Some(&stand_in) if spelled.iter().any(|control| text[at..].starts_with(control)) => stand_in,
                _ => character,
            });
            disguised.collect()
        };
        let disguised: Vec<Message> =
            messages.iter().map(|message| Message::new(disguise(&message.role), disguise(&message.content))).collect();
        let originals = stand_ins.iter().map(|(&original, &stand_in)| (stand_in, original)).collect();
        tokenizer.encode_restoring(&self.render(&disguised)?, &originals)
    }
}
