//! Text to ids, and each id to its bytes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use outcore_formats::ModelFile;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::NFC;
use tokenizers::{AddedVocabulary, OffsetReferential, OffsetType};

use crate::byte_level::{self, ByteLevel};
use crate::sentencepiece::{self, LeadingSpace, SentencePiece};
use crate::vocabulary::{Roles, Scheme, Token, Vocabulary, ids};
use crate::{Decoder, Error};

/// What encodes the text between added tokens.
enum Encoder {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(SentencePiece),
}

/// Cuts text into tokens.
pub(crate) struct Cutter {
    added: AddedVocabulary,
    normalizer: Option<NFC>,
    encoder: Encoder,
}

/// A model's own tokenizer.
pub struct Tokenizer {
    pub(crate) cutter: Arc<Cutter>,
    /// What each id stands for.
    pieces: Vec<Box<[u8]>>,
    pub(crate) ends: Vec<u32>,
    /// In order.
    control_ids: Vec<u32>,
    message_end: Option<u32>,
    adds_bos: bool,
    pub(crate) adds_space: bool,
    pub(crate) roles: Roles,
    /// Finds the control tokens' spellings.
    pub(crate) controls: AhoCorasick,
    pub(crate) template: Option<String>,
    /// Made when the first grammar is.
    pub(crate) compiler: OnceLock<Result<llguidance::ParserFactory, String>>,
}

impl Tokenizer {
    /// Reads the tokenizer from a GGUF's settings, or from the files beside a model's safetensors.
    pub fn load(model: &ModelFile) -> Result<Self, Error> {
        let vocabulary = Vocabulary::read(model)?;
        let (ends, message_end) = (vocabulary.ends(), vocabulary.message_end());
        let Vocabulary { tokens, scheme, roles, adds_bos, template, .. } = vocabulary;
        let normalizer = matches!(&scheme, Scheme::ByteLevel(splitting, _) if splitting.composes).then_some(NFC);
        let adds_space = matches!(scheme, Scheme::SentencePiece(leading, _) if leading != LeadingSpace::Never);
        let (encoder, pieces) = match scheme {
            Scheme::ByteLevel(splitting, merges) => {
                let encoder = Box::new(ByteLevel::new(&tokens, splitting, merges)?);
                (Encoder::ByteLevel(encoder), byte_level::pieces(&tokens))
            }
            Scheme::SentencePiece(leading, order) => {
                let encoder = SentencePiece::new(&tokens, leading, order, roles.unknown)?;
                (Encoder::SentencePiece(encoder), tokens.iter().map(sentencepiece::piece).collect())
            }
        };
        let controls = tokens.iter().filter_map(Token::control).filter(|spelling| !spelling.is_empty());
        let added = added_vocabulary(&tokens, normalizer.as_ref()).map_err(Error::damaged)?;
        Ok(Self {
            cutter: Arc::new(Cutter { added, normalizer, encoder }),
            control_ids: (0..).zip(&tokens).filter_map(|(id, token)| token.control().map(|_| id)).collect(),
            compiler: OnceLock::new(),
            pieces,
            ends,
            message_end,
            adds_bos,
            adds_space,
            roles,
            controls: AhoCorasick::new(controls).map_err(Error::damaged)?,
            template,
        })
    }

    /// The ids of `text` exactly as it is. Control tokens in it are recognised, and no BOS is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.cutter.encode(text, &HashMap::new())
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

    /// Whether a conversation has this token after a message.
    pub fn ends_message(&self, id: u32) -> bool {
        self.is_end(id) || self.message_end == Some(id)
    }

    /// One more than the highest id. A model's embedding may have more rows than this.
    pub fn vocabulary_size(&self) -> usize {
        self.pieces.len()
    }

    /// What one token spells, which may be a part of a character. An id that the tokenizer lacks spells nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], |piece| piece)
    }

    /// The control token that is spelled so.
    pub(crate) fn control(&self, spelling: &str) -> Option<u32> {
        self.control_ids.iter().copied().find(|&id| self.bytes(id) == spelling.as_bytes())
    }

    pub(crate) fn is_control(&self, id: u32) -> bool {
        self.control_ids.binary_search(&id).is_ok()
    }
}

impl Cutter {
    /// Encodes `text`, replacing characters by their `originals` once the control tokens have been found.
    pub fn encode(&self, text: &str, originals: &HashMap<char, char>) -> Result<Vec<u32>, Error> {
        let parts = self.added.extract_and_normalize(self.normalizer.as_ref(), text);
        let mut ids = Vec::new();
        for (part, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(added) = added {
                ids.extend(added.iter().map(|token| token.id));
                continue;
            }
            let part: String = part.chars().map(|character| *originals.get(&character).unwrap_or(&character)).collect();
            match &self.encoder {
                Encoder::ByteLevel(encoder) => encoder.encode(&part, &mut ids),
                Encoder::SentencePiece(encoder) => encoder.encode(&part, &mut ids),
            }
            .map_err(Error::damaged)?;
        }
        Ok(ids)
    }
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
