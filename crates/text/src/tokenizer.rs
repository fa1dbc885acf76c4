//! Byte-level BPE: text to ids, and each id to its bytes.

use std::collections::{HashMap, HashSet};

use outcore_formats::ModelFile;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior,
};

use crate::vocabulary::{Roles, Token, Vocabulary};
use crate::{Decoder, Error};

/// A model's own tokenizer.
pub struct Tokenizer {
    added: AddedVocabulary,
    normalizer: Option<NFC>,
    splits: Vec<Split>,
    bpe: BPE,
    /// What each id stands for.
    pieces: Vec<Box<[u8]>>,
    ends: Vec<u32>,
    adds_bos: bool,
    pub(crate) roles: Roles,
    /// The control tokens' spellings.
    pub(crate) controls: Vec<String>,
    pub(crate) template: Option<String>,
}

impl Tokenizer {
    /// Reads the tokenizer from a GGUF's settings, or from the files beside a model's safetensors.
    pub fn load(model: &ModelFile) -> Result<Self, Error> {
        let vocabulary = Vocabulary::read(model)?;
        let ends = vocabulary.ends();
        let Vocabulary { tokens, merges, splitting, roles, adds_bos, template, .. } = vocabulary;
        let normalizer = splitting.composes.then_some(NFC);
        let split = |pattern| Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false);
        Ok(Self {
            added: added_vocabulary(&tokens, normalizer.as_ref()).map_err(Error::damaged)?,
            normalizer,
            splits: splitting.patterns.into_iter().map(split).collect::<Result<_, _>>().map_err(Error::damaged)?,
            bpe: bpe(&tokens, merges, splitting.whole_words)?,
            pieces: pieces(&tokens),
            ends,
            adds_bos,
            roles,
            controls: tokens.iter().filter_map(Token::control).filter(|s| !s.is_empty()).map(str::to_owned).collect(),
            template,
        })
    }

    /// The ids of `text` exactly as it is. Control tokens in it are recognised, and no BOS is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_restoring(text, &HashMap::new())
    }

    /// As [`encode`](Self::encode), after a BOS if the model starts with one and `text` does not.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = self.encode(text)?;
        if let Some(bos) = self.roles.bos.filter(|bos| self.adds_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The text of `ids` in one piece. A [`Decoder`] gives the same as they arrive.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = Decoder::default();
        let text: String = ids.iter().map(|&id| decoder.push(self, id)).collect();
        text + &decoder.finish()
    }

    /// Whether generating `id` ends the answer.
    pub fn is_end(&self, id: u32) -> bool {
        self.ends.contains(&id)
    }

    /// One more than the highest id. A model's embedding may have more rows than this.
    pub fn vocabulary_size(&self) -> usize {
        self.pieces.len()
    }

    pub(crate) fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], |piece| piece)
    }

    /// Encodes `text`, replacing characters by their `originals` once the control tokens have been found.
    pub(crate) fn encode_restoring(&self, text: &str, originals: &HashMap<char, char>) -> Result<Vec<u32>, Error> {
        let mut words = self.added.extract_and_normalize(self.normalizer.as_ref(), text);
        self.merge(&mut words, originals).map_err(Error::damaged)?;
        let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words.into_iter().flat_map(|(_, _, tokens)| tokens.iter().flatten()).map(|token| token.id).collect())
    }

    fn merge(&self, words: &mut PreTokenizedString, originals: &HashMap<char, char>) -> tokenizers::Result<()> {
        if !originals.is_empty() {
            words.normalize(|text| {
                text.map(|character| originals.get(&character).copied().unwrap_or(character));
                Ok(())
            })?;
        }
        self.splits.iter().try_for_each(|split| split.pre_tokenize(words))?;
        ByteLevel::default().add_prefix_space(false).use_regex(false).pre_tokenize(words)?;
        words.tokenize(|word| self.bpe.tokenize(word.get()))
    }
}

/// Maps to their ids the spellings of the tokens that `keep` picks.
fn ids(tokens: &[Token], keep: impl Fn(&Token) -> bool) -> Vocab {
    let kept = (0..).zip(tokens).filter(|(_, token)| keep(token));
    kept.filter_map(|(id, token)| Some((token.spelling()?.to_owned(), id))).collect()
}

fn added_vocabulary(tokens: &[Token], normalizer: Option<&NFC>) -> tokenizers::Result<AddedVocabulary> {
    // The library numbers added tokens by looking them up in a model.
    let numbering = BPE::builder().vocab_and_merges(ids(tokens, |token| matches!(token, Token::Added(_))), Vec::new());
    let added = tokens.iter().filter_map(|token| match token {
        Token::Added(added) => Some(added.clone()),
        _ => None,
    });
    let mut vocabulary = AddedVocabulary::new();
    vocabulary.add_tokens(added, &numbering.build()?, normalizer)?;
    Ok(vocabulary)
}

/// Leaves the control tokens out, so that no text can be merged into one.
fn bpe(tokens: &[Token], merges: Vec<(String, String)>, whole_words: bool) -> Result<BPE, Error> {
    let controls: HashSet<&str> = tokens.iter().filter_map(Token::control).collect();
    let vocab = ids(tokens, |token| token.control().is_none());
    let mut usable = Vec::with_capacity(merges.len());
    for (left, right) in merges {
        let joined = format!("{left}{right}");
        let absent = [&left, &right, &joined].into_iter().find(|spelling| !vocab.contains_key(*spelling));
        match absent {
            None => usable.push((left, right)),
            Some(spelling) if controls.contains(spelling.as_str()) => {}
            Some(spelling) => return Err(Error::damaged(format!("a merge needs {spelling:?}, which is not a token"))),
        }
    }
    BPE::builder().vocab_and_merges(vocab, usable).ignore_merges(whole_words).build().map_err(Error::damaged)
}

fn pieces(tokens: &[Token]) -> Vec<Box<[u8]>> {
    // In GPT-2's alphabet, Latin-1's visible characters stand for themselves, and the other bytes follow from U+0100.
    let (visible, hidden): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    let byte_of: HashMap<char, u8> =
        visible.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(hidden)).collect();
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
