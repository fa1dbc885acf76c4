//! Text to ids, and each id to its bytes.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use outcore_formats::ModelFile;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::NFC;
use tokenizers::{AddedVocabulary, OffsetReferential, OffsetType};

use crate::byte_level::{self, ByteLevel};
use crate::encoding::Encoding;
use crate::infill::FimTokens;
use crate::sentencepiece::{self, LeadingSpace, SentencePiece};
use crate::vocabulary::{Scheme, SpecialTokens, Token, Vocabulary, ids};
use crate::{Decoder, Error, gguf};

/// What the search for added tokens takes for each byte of its text, and for each token that it finds.
const SEARCH_BYTES_PER_BYTE: usize = 64;
const SEARCH_BYTES_PER_TOKEN: usize = 768;
/// A long text is therefore searched in segments of about this length.
const SEGMENT_BYTES: usize = 2 << 10;

/// What encodes the text between added tokens.
enum WordEncoder {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(SentencePiece),
}

/// Cuts text into tokens.
pub(crate) struct TextEncoder {
    added: AddedVocabulary,
    /// For each byte, whether an added token starts with it.
    starts_added: [bool; 256],
    added_pairs: Option<HashSet<[char; 2]>>,
    normalizer: Option<NFC>,
    encoder: WordEncoder,
}

/// A model's own tokenizer.
pub struct Tokenizer {
    pub(crate) text_encoder: Arc<TextEncoder>,
    /// What each id stands for.
    pieces: Vec<Box<[u8]>>,
    pub(crate) ends: Vec<u32>,
    /// The ids that must never be generated, sorted.
    suppressed: Vec<u32>,
    /// The ids of the control tokens, sorted.
    control_ids: Vec<u32>,
    message_end: Option<u32>,
    pub(crate) fim_tokens: Option<FimTokens>,
    adds_bos: bool,
    pub(crate) adds_space: bool,
    pub(crate) special_tokens: SpecialTokens,
    /// Finds the control tokens' spellings.
    pub(crate) controls: AhoCorasick,
    pub(crate) template: Option<String>,
    pub(crate) tool_template: Option<String>,
    /// What compiles grammars. It is made with the first grammar.
    pub(crate) parser_factory: OnceLock<Result<llguidance::ParserFactory, String>>,
}

impl Tokenizer {
    /// Reads the tokenizer from a GGUF's settings, or from the files beside a model's safetensors.
    pub fn load(model: &ModelFile) -> Result<Self, Error> {
        let vocabulary = Vocabulary::read(model)?;
        let ends = vocabulary.ends();
        let message_end = vocabulary.message_end();
        let Vocabulary { tokens, scheme, special_tokens, adds_bos, template, tool_template, .. } = vocabulary;
        let normalizer =
            matches!(&scheme, Scheme::ByteLevel(pre_tokenizer, _) if pre_tokenizer.normalizes_nfc).then_some(NFC);
        let adds_space = matches!(scheme, Scheme::SentencePiece(leading, _) if leading != LeadingSpace::Never);
        let (encoder, pieces) = match scheme {
            Scheme::ByteLevel(pre_tokenizer, merges) => {
                let encoder = Box::new(ByteLevel::new(&tokens, pre_tokenizer, merges)?);
                (WordEncoder::ByteLevel(encoder), byte_level::pieces(&tokens))
            }
            Scheme::SentencePiece(leading, priority) => {
                let encoder = SentencePiece::new(&tokens, leading, priority, special_tokens.unknown)?;
                (WordEncoder::SentencePiece(encoder), tokens.iter().map(sentencepiece::piece).collect())
            }
        };
        let controls = tokens.iter().filter_map(Token::control).filter(|spelling| !spelling.is_empty());
        let added = added_vocabulary(&tokens, normalizer.as_ref()).map_err(Error::damaged)?;
        Ok(Self {
            text_encoder: Arc::new(TextEncoder {
                starts_added: first_bytes(&added),
                added_pairs: added_pairs(&added),
                added,
                normalizer,
                encoder,
            }),
            control_ids: (0..).zip(&tokens).filter_map(|(id, token)| token.control().map(|_| id)).collect(),
            parser_factory: OnceLock::new(),
            pieces,
            ends,
            suppressed: gguf::suppressed(model.settings())?,
            message_end,
            fim_tokens: FimTokens::find(model.settings(), &tokens),
            adds_bos,
            adds_space,
            special_tokens,
            controls: AhoCorasick::new(controls).map_err(Error::damaged)?,
            template,
            tool_template,
        })
    }

    /// The ids of `text` exactly as it is. Control tokens in it are recognised, and no BOS is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_within(text, usize::MAX)
    }

    /// As [`encode`](Self::encode), but fails with [`Error::Memory`] before it would hold more than `memory` bytes.
    pub fn encode_within(&self, text: &str, memory: usize) -> Result<Vec<u32>, Error> {
        self.text_encoder.encode_within(text, &HashMap::new(), memory)
    }

    /// As [`encode`](Self::encode), after a BOS if the model starts with one and `text` does not.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode(text).map(|ids| self.with_bos(ids))
    }

    /// `ids`, after a BOS if the model starts with one and they do not.
    pub fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.special_tokens.bos.filter(|bos| self.adds_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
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

    /// The ids that the model's file says must never be generated, in order.
    pub fn suppressed(&self) -> &[u32] {
        &self.suppressed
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

    /// Whether `id` is a control token, which marks a prompt's structure and is no text.
    pub fn is_control(&self, id: u32) -> bool {
        self.control_ids.binary_search(&id).is_ok()
    }
}

impl TextEncoder {
    /// Encodes `text`, replacing characters by their `originals` once the control tokens have been found.
    pub fn encode(&self, text: &str, originals: &HashMap<char, char>) -> Result<Vec<u32>, Error> {
        self.encode_within(text, originals, usize::MAX)
    }

    /// As [`Self::encode`], with at most `memory` bytes held at a time.
    pub fn encode_within(&self, text: &str, originals: &HashMap<char, char>, memory: usize) -> Result<Vec<u32>, Error> {
        self.encode_parts(text, originals, &|_| false, memory)
    }

    /// Encodes the spellings of the `excluded` added tokens as any other text.
    pub fn encode_without(&self, text: &str, excluded: &dyn Fn(u32) -> bool, memory: usize) -> Result<Vec<u32>, Error> {
        self.encode_parts(text, &HashMap::new(), excluded, memory)
    }

    fn encode_parts(
        &self,
        text: &str,
        originals: &HashMap<char, char>,
        excluded: &dyn Fn(u32) -> bool,
        memory: usize,
    ) -> Result<Vec<u32>, Error> {
        // The text between two added tokens is copied, and then each of its words is.
        let copies = 3 * text.len();
        let mut encoding = Encoding::within(memory.checked_sub(copies).ok_or(Error::Memory { needed: copies })?);
        let mut plain = String::new();
        let mut rest = text;
        while !rest.is_empty() {
            let segment;
            (segment, rest) = rest.split_at(self.segment(rest));
            let most_added = segment.bytes().filter(|&byte| self.starts_added[usize::from(byte)]).count();
            encoding.check_room(SEARCH_BYTES_PER_BYTE * segment.len() + SEARCH_BYTES_PER_TOKEN * most_added)?;
            let parts = self.added.extract_and_normalize(self.normalizer.as_ref(), segment);
            for (part, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                match added.as_ref().filter(|added| !added.iter().any(|token| excluded(token.id))) {
                    None => {
                        plain.extend(part.chars().map(|character| *originals.get(&character).unwrap_or(&character)))
                    }
                    Some(added) => {
                        self.encode_plain(&mut plain, &mut encoding)?;
                        encoding.ids.extend(added.iter().map(|token| token.id));
                    }
                }
            }
        }
        self.encode_plain(&mut plain, &mut encoding).map(|()| encoding.ids)
    }

    /// How much of `text` to search for added tokens at once. A segment ends between two characters that no added
    /// token, stripping of white space or composition can join.
    fn segment(&self, text: &str) -> usize {
        let is_firm = |character: char| {
            matches!(character, '!'..='~' | 'α'..='ω' | 'А'..='я' | '\u{5d0}'..='\u{5ea}' | '\u{621}'..='\u{64a}' | 'ก'..='ฮ' | 'ぁ'..='ゖ')
                || matches!(character, '\u{4e00}'..='\u{9fff}' | '가'..='힣')
        };
        let parts = |pair: [char; 2]| {
            pair.into_iter().all(is_firm) && self.added_pairs.as_ref().is_some_and(|it| !it.contains(&pair))
        };
        let start = (SEGMENT_BYTES..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
        let mut pairs = text[start..].chars().zip(text[start..].char_indices().skip(1));
        pairs.find(|&(first, (_, second))| parts([first, second])).map_or(text.len(), |(_, (at, _))| start + at)
    }

    /// Takes text that has no added token.
    fn encode_plain(&self, text: &mut String, encoding: &mut Encoding) -> Result<(), Error> {
        let text = std::mem::take(text);
        match &self.encoder {
            _ if text.is_empty() => Ok(()),
            WordEncoder::ByteLevel(encoder) => encoder.encode(&text, encoding),
            WordEncoder::SentencePiece(encoder) => encoder.encode(&text, encoding),
        }
    }
}

fn first_bytes(added: &AddedVocabulary) -> [bool; 256] {
    let firsts: HashSet<u8> = added.get_vocab().keys().filter_map(|spelling| spelling.bytes().next()).collect();
    std::array::from_fn(|byte| firsts.contains(&(byte as u8)))
}

/// The neighbours within added tokens, or `None` if a token depends on what is beside it.
fn added_pairs(added: &AddedVocabulary) -> Option<HashSet<[char; 2]>> {
    let tokens = added.get_added_tokens_decoder().values();
    let pairs = tokens.clone().flat_map(|token| token.content.chars().zip(token.content.chars().skip(1)));
    tokens.clone().all(|token| !token.single_word).then(|| pairs.map(<[char; 2]>::from).collect())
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
