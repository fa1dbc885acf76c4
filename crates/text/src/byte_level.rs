//! Byte-level BPE: patterns cut the text into words, whose bytes are merged.

use std::collections::HashMap;

use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::Error;
use crate::encoding::Encoding;
use crate::pre_tokenizer::{Pattern, PreTokenizer};
use crate::vocabulary::{Merges, Token, bpe};

pub(crate) struct ByteLevel {
    patterns: Vec<Pattern>,
    alphabet: [char; 256],
    bpe: BPE,
}

impl ByteLevel {
    pub fn new(tokens: &[Token], pre_tokenizer: PreTokenizer, merges: Merges) -> Result<Self, Error> {
        Ok(Self {
            patterns: pre_tokenizer.compile()?,
            alphabet: alphabet(),
            bpe: bpe(tokens, merges)?.ignore_merges(pre_tokenizer.ignore_merges).build().map_err(Error::damaged)?,
        })
    }

    pub fn encode(&self, text: &str, encoding: &mut Encoding) -> Result<(), Error> {
        self.cut_and_merge(text, &self.patterns, encoding)
    }

    fn cut_and_merge(&self, text: &str, patterns: &[Pattern], encoding: &mut Encoding) -> Result<(), Error> {
        if let Some((pattern, later)) = patterns.split_first() {
            return pattern.cut(text, |piece| self.cut_and_merge(piece, later, encoding));
        }
        encoding.add(text, |ids| {
            let word: String = text.bytes().map(|byte| self.alphabet[usize::from(byte)]).collect();
            ids.extend(self.bpe.tokenize(&word)?.iter().map(|token| token.id));
            Ok(())
        })
    }
}

/// GPT-2's character for each byte. Latin-1's visible ones stand for themselves, and the others follow from U+0100.
pub(crate) fn alphabet() -> [char; 256] {
    let mut alphabet = std::array::from_fn(|byte| char::from(byte as u8));
    let hidden =
        alphabet.iter_mut().filter(|character| !matches!(u32::from(**character), 33..=126 | 161..=172 | 174..));
    hidden.zip('\u{100}'..).for_each(|(character, stand_in)| *character = stand_in);
    alphabet
}

/// The bytes that each token stands for.
pub(crate) fn pieces(tokens: &[Token]) -> Vec<Box<[u8]>> {
    let byte_of: HashMap<char, u8> = alphabet().into_iter().zip(0..=255).collect();
    let piece = |token: &Token| {
        let spelling = token.spelling().unwrap_or_default();
        let translated = match token {
            Token::Normal(_) => spelling.chars().map(|character| byte_of.get(&character).copied()).collect(),
            _ => None,
        };
        translated.unwrap_or_else(|| spelling.as_bytes().into())
    };
    tokens.iter().map(piece).collect()
}
