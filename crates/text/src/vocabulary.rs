//! What a model says about its text, whichever format it came in.

use std::collections::HashSet;

use outcore_formats::ModelFile;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use crate::pre_tokenizer::PreTokenizer;
use crate::sentencepiece::{LeadingSpace, MergePriority};
use crate::{Error, folder, gguf};

/// Sixteen times the largest vocabulary in use.
pub(crate) const MAX_TOKENS: usize = 1 << 22;

/// Control tokens that end a turn, although many files do not list them as such.
const TURN_ENDS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    GEMMA4_TURN_END,
    "<|tool_response>",
    HARMONY_RETURN,
    "<|call|>",
    "<|eot|>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
    "[e~[",
    END,
];
const GEMMA4_TURN_END: &str = "<turn|>";
const HARMONY_RETURN: &str = "<|return|>";
/// In gpt-oss's format, harmony, this token ends one message of several in an answer, such as its reasoning.
const END: &str = "<|end|>";

/// BPE's merges, in order of priority.
pub(crate) type Merges = Vec<(String, String)>;

#[derive(Clone)]
pub(crate) enum Token {
    /// A token that is made by BPE, and spelled in the [`Scheme`]'s alphabet.
    Normal(String),
    /// A token that is found in the text before BPE, and spelled as it is. It is a control token if it is `special`.
    Added(AddedToken),
    /// An id that stands for no text.
    Unused,
}

impl Token {
    pub fn added(spelling: &str, is_control: bool) -> Self {
        Self::Added(AddedToken::from(spelling, is_control).normalized(false))
    }

    pub fn spelling(&self) -> Option<&str> {
        match self {
            Self::Normal(spelling) => Some(spelling),
            Self::Added(added) => Some(&added.content),
            Self::Unused => None,
        }
    }

    pub fn control(&self) -> Option<&str> {
        match self {
            Self::Added(added) if added.special => Some(&added.content),
            _ => None,
        }
    }

    /// Whether the token's spelling alone shows that it ends a turn.
    pub fn ends_turn(&self) -> bool {
        self.control().is_some_and(|spelling| TURN_ENDS.contains(&spelling))
    }
}

/// The tokens that a chat template can ask for by their role.
#[derive(Clone, Copy, Default)]
pub(crate) struct SpecialTokens {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    pub padding: Option<u32>,
}

/// How the text between added tokens becomes normal ones.
pub(crate) enum Scheme {
    ByteLevel(PreTokenizer, Merges),
    SentencePiece(LeadingSpace, MergePriority),
}

pub(crate) struct Vocabulary {
    /// The tokens, indexed by id.
    pub tokens: Vec<Token>,
    pub scheme: Scheme,
    pub special_tokens: SpecialTokens,
    pub adds_bos: bool,
    /// Ids that the model lists as ending an answer, besides `special_tokens.eos`.
    pub other_ends: Vec<u32>,
    pub template: Option<String>,
    /// What some models have in place of `template` for a conversation with tools.
    pub tool_template: Option<String>,
}

impl Vocabulary {
    /// A vocabulary with no special tokens and no template yet.
    pub fn new(tokens: Vec<Token>, scheme: Scheme) -> Self {
        Self {
            tokens,
            scheme,
            special_tokens: SpecialTokens::default(),
            adds_bos: false,
            other_ends: Vec::new(),
            template: None,
            tool_template: None,
        }
    }

    pub fn read(model: &ModelFile) -> Result<Self, Error> {
        let mut vocabulary = match model.folder() {
            Some(path) => folder::read(path)?,
            None => gguf::read(model.settings())?,
        };
        // Gemma 4 needs its BOS, which some of its files leave to the chat template. llama.cpp overrides them too.
        vocabulary.adds_bos |= vocabulary.is_gemma4();
        Ok(vocabulary)
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        (0..).zip(&self.tokens).find(|(_, token)| token.spelling() == Some(spelling)).map(|(id, _)| id)
    }

    pub fn is_gemma4(&self) -> bool {
        matches!(self.scheme, Scheme::SentencePiece(LeadingSpace::Never, MergePriority::Merges(_)))
            && self.id(GEMMA4_TURN_END).is_some()
    }

    /// The id that ends a message of gpt-oss, whose answers may have several.
    pub fn message_end(&self) -> Option<u32> {
        self.tokens.iter().position(|token| token.control() == Some(END)).map(|id| id as u32)
    }

    /// Every id that ends an answer.
    pub fn ends(&self) -> Vec<u32> {
        let control = |id: u32| self.tokens.get(id as usize).and_then(Token::control);
        let ids = 0..self.tokens.len() as u32;
        let is_harmony = ids.clone().any(|id| control(id) == Some(HARMONY_RETURN));
        let by_spelling = ids.filter(|&id| self.tokens[id as usize].ends_turn());
        let ends = self.special_tokens.eos.into_iter().chain(self.other_ends.iter().copied()).chain(by_spelling);
        ends.filter(|&id| !(is_harmony && control(id) == Some(END))).collect()
    }
}

pub(crate) fn check_token_count(count: usize) -> Result<(), Error> {
    if count > MAX_TOKENS {
        return Err(Error::damaged(format!("it has {count} tokens, and the limit is {MAX_TOKENS}")));
    }
    Ok(())
}

/// Puts `token` at `id`, in place of what was there.
pub(crate) fn set_token(tokens: &mut Vec<Token>, id: u32, token: Token) -> Result<(), Error> {
    let id = id as usize;
    if id >= MAX_TOKENS {
        return Err(Error::damaged(format!("it has a token with id {id}, and the limit is {MAX_TOKENS}")));
    }
    tokens.resize(tokens.len().max(id + 1), Token::Unused);
    tokens[id] = token;
    Ok(())
}

/// Maps to their ids the spellings of the tokens that `keep` picks.
pub(crate) fn ids(tokens: &[Token], keep: impl Fn(&Token) -> bool) -> Vocab {
    let kept = (0..).zip(tokens).filter(|(_, token)| keep(token));
    kept.filter_map(|(id, token)| Some((token.spelling()?.to_owned(), id))).collect()
}

/// Reads a merge written as `left right`. Neither alphabet has a space of its own.
pub(crate) fn split_merge(merge: &str) -> Result<(String, String), Error> {
    let (left, right) = merge.split_once(' ').ok_or_else(|| Error::damaged(format!("{merge:?} is not a merge")))?;
    Ok((left.into(), right.into()))
}

/// A BPE model that leaves the control tokens out, so that no text can be merged into one.
pub(crate) fn bpe(tokens: &[Token], mut merges: Merges) -> Result<BpeBuilder, Error> {
    let controls: HashSet<&str> = tokens.iter().filter_map(Token::control).collect();
    let vocab = ids(tokens, |token| token.control().is_none());
    let mut missing = None;
    merges.retain(|(left, right)| {
        let joined = format!("{left}{right}");
        let absent = [left, right, &joined].into_iter().find(|spelling| !vocab.contains_key(*spelling));
        missing = missing.take().or(absent.filter(|spelling| !controls.contains(spelling.as_str())).cloned());
        absent.is_none()
    });
    match missing {
        Some(spelling) => Err(Error::damaged(format!("a merge needs {spelling:?}, which is not a token"))),
        None => Ok(BPE::builder().vocab_and_merges(vocab, merges).cache_capacity(0)),
    }
}
