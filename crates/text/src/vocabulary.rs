//! What a model says about its text, whichever format it came in.

use outcore_formats::ModelFile;
use tokenizers::AddedToken;

use crate::splitting::Splitting;
use crate::{Error, folder, gguf};

/// Sixteen times the largest vocabulary in use.
pub(crate) const MAX_TOKENS: usize = 1 << 22;

/// Control tokens that end a turn, although many files do not list them as such.
const TURN_ENDS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"];

#[derive(Clone)]
pub(crate) enum Token {
    /// Made by BPE, and spelled in the byte-level alphabet.
    Normal(String),
    /// Found in the text before BPE, and spelled as it is. It is a control token if it is `special`.
    Added(AddedToken),
    /// An id that stands for no text.
    Unused,
}

impl Token {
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
}

/// The tokens that a chat template can ask for by their role.
#[derive(Clone, Copy)]
pub(crate) struct Roles {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub unknown: Option<u32>,
    pub padding: Option<u32>,
}

pub(crate) struct Vocabulary {
    /// Indexed by id.
    pub tokens: Vec<Token>,
    /// In order of priority.
    pub merges: Vec<(String, String)>,
    pub splitting: Splitting,
    pub roles: Roles,
    pub adds_bos: bool,
    /// Ids that the model lists as ending an answer, besides `roles.eos`.
    pub other_ends: Vec<u32>,
    pub template: Option<String>,
}

impl Vocabulary {
    pub fn read(model: &ModelFile) -> Result<Self, Error> {
        match model.folder() {
            Some(path) => folder::read(path),
            None => gguf::read(model.settings()),
        }
    }

    /// Every id that ends an answer.
    pub fn ends(&self) -> Vec<u32> {
        let ends_turn = |token: &Token| token.control().is_some_and(|spelling| TURN_ENDS.contains(&spelling));
        let by_spelling = (0..).zip(&self.tokens).filter(|(_, token)| ends_turn(token)).map(|(id, _)| id);
        self.roles.eos.into_iter().chain(self.other_ends.iter().copied()).chain(by_spelling).collect()
    }
}

/// Reads a merge written as `left right`. The byte-level alphabet has no space of its own.
pub(crate) fn split_merge(merge: &str) -> Result<(String, String), Error> {
    let (left, right) = merge.split_once(' ').ok_or_else(|| Error::damaged(format!("{merge:?} is not a merge")))?;
    Ok((left.into(), right.into()))
}
