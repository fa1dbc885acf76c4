//! SentencePiece's BPE: characters are merged, with a mark for the space, and one that has no token becomes bytes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::Error;
use crate::encoding::Encoding;
use crate::vocabulary::{Merges, Token, bpe};

/// How tokens spell a space.
pub(crate) const SPACE: char = '▁';

/// Whether a space is put before the text, and before each part of it that follows an added token.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LeadingSpace {
    Never,
    Always,
    /// Before each part that does not start with one.
    IfAbsent,
    /// Before the text alone, if it does not start with one.
    FirstIfAbsent,
}

impl LeadingSpace {
    pub fn always_if(wanted: bool) -> Self {
        if wanted { Self::Always } else { Self::Never }
    }
}

/// Which two neighbours are merged next.
pub(crate) enum MergePriority {
    /// The pair that makes the token with the highest score, and the leftmost of equals. Scores are indexed by id.
    Scores(Vec<f32>),
    Merges(Merges),
}

impl MergePriority {
    /// A score for each of `tokens`. The earlier a merge makes a token, the higher is its score.
    pub fn scores(self, tokens: &[Token]) -> Vec<f32> {
        let mut scores = match self {
            Self::Scores(scores) => scores,
            Self::Merges(merges) => {
                let never = merges.len();
                let ranks: HashMap<String, usize> =
                    merges.into_iter().enumerate().rev().map(|(rank, (left, right))| (left + &right, rank)).collect();
                let rank = |token: &Token| *token.spelling().and_then(|text| ranks.get(text)).unwrap_or(&never);
                tokens.iter().map(|token| -(rank(token) as f32)).collect()
            }
        };
        scores.resize(tokens.len(), 0.0);
        scores
    }
}

/// The byte that a token such as `<0x0A>` stands for.
pub(crate) fn byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The bytes that `token` stands for.
pub(crate) fn piece(token: &Token) -> Box<[u8]> {
    let spelling = token.spelling().unwrap_or_default();
    match byte(spelling) {
        _ if token.control().is_some() => spelling.as_bytes().into(),
        Some(byte) => [byte].into(),
        None => spelling.replace(SPACE, " ").into_bytes().into(),
    }
}

pub(crate) struct SentencePiece {
    leading: LeadingSpace,
    /// The characters that some token has before a space. After any other, a space starts a word that no merge leaves.
    before_spaces: HashSet<char>,
    merger: Merger,
}

enum Merger {
    ByScore(Box<ScoredMerger>),
    ByMerges(Box<BPE>),
}

impl SentencePiece {
    pub fn new(
        tokens: &[Token],
        leading: LeadingSpace,
        priority: MergePriority,
        unknown: Option<u32>,
    ) -> Result<Self, Error> {
        let spellings = || (0..).zip(tokens).filter_map(|(id, token)| Some((id, token.spelling()?)));
        let mut bytes = [None; 256];
        for (id, byte) in spellings().filter_map(|(id, spelling)| Some((id, byte(spelling)?))) {
            bytes[usize::from(byte)] = Some(id);
        }
        let merger = match priority {
            MergePriority::Scores(scores) => {
                Merger::ByScore(Box::new(ScoredMerger::new(tokens, &scores, bytes, unknown)?))
            }
            // The library would drop a character that has neither a token nor bytes, unless it could merge text into
            // the unknown token, which is a control token.
            MergePriority::Merges(_) if bytes.contains(&None) => {
                Merger::ByScore(Box::new(ScoredMerger::new(tokens, &priority.scores(tokens), bytes, unknown)?))
            }
            MergePriority::Merges(merges) => {
                Merger::ByMerges(Box::new(bpe(tokens, merges)?.byte_fallback(true).build().map_err(Error::damaged)?))
            }
        };
        let pairs = spellings().flat_map(|(_, spelling)| spelling.chars().zip(spelling.chars().skip(1)));
        let before_spaces = pairs.filter(|&(_, next)| next == SPACE).map(|(character, _)| character).collect();
        Ok(Self { leading, before_spaces, merger })
    }

    /// Appends the ids of `part` to those of the text before it.
    pub fn encode(&self, part: &str, encoding: &mut Encoding) -> Result<(), Error> {
        let absent = !part.starts_with([' ', SPACE]);
        let leads = match self.leading {
            LeadingSpace::Never => false,
            LeadingSpace::Always => true,
            LeadingSpace::IfAbsent => absent,
            LeadingSpace::FirstIfAbsent => absent && encoding.ids.is_empty(),
        };
        let mut word = String::from_iter(leads.then_some(SPACE));
        for character in part.chars().map(|character| if character == ' ' { SPACE } else { character }) {
            if character == SPACE && word.ends_with(|last| !self.before_spaces.contains(&last)) {
                encoding.add(&word, |ids| self.merge(&word, ids))?;
                word.clear();
            }
            word.push(character);
        }
        encoding.add(&word, |ids| self.merge(&word, ids))
    }

    fn merge(&self, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        match &self.merger {
            Merger::ByScore(scored) => scored.merge(word, ids),
            Merger::ByMerges(bpe) => ids.extend(bpe.tokenize(word)?.iter().map(|token| token.id)),
        }
        Ok(())
    }
}

/// A list of merges cannot stand in for scores: Llama 2's runs of spaces, for one, all have the same.
struct ScoredMerger {
    tokens: HashMap<Box<str>, RankedToken>,
    /// Each byte's id, or else the unknown token's.
    bytes: Vec<u32>,
    unknown: Option<u32>,
}

#[derive(Clone, Copy)]
struct RankedToken {
    id: u32,
    /// How many tokens have a higher score.
    rank: u32,
}

impl ScoredMerger {
    fn new(tokens: &[Token], scores: &[f32], bytes: [Option<u32>; 256], unknown: Option<u32>) -> Result<Self, Error> {
        let bytes = bytes.into_iter().map(|id| id.or(unknown)).collect::<Option<_>>();
        let bytes = bytes.ok_or_else(|| Error::damaged("it has neither a token for each byte nor an unknown token"))?;
        let mut sorted: Vec<f32> = scores.iter().copied().filter(|score| !score.is_nan()).collect();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let entries = (0..).zip(tokens).zip(scores).filter_map(|((id, token), score)| {
            let spelling = token.spelling().filter(|&text| token.control().is_none() && byte(text).is_none())?;
            let rank = sorted.partition_point(|other| other > score) as u32;
            Some((spelling.into(), RankedToken { id, rank }))
        });
        Ok(Self { tokens: entries.collect(), bytes, unknown })
    }

    fn merge(&self, word: &str, ids: &mut Vec<u32>) {
        // Where the symbols that start and that end at each byte have their other end.
        let mut ends = vec![None; word.len() + 1];
        let mut starts = vec![None; word.len() + 1];
        for (start, character) in word.char_indices() {
            let end = start + character.len_utf8();
            (ends[start], starts[end]) = (Some(end), Some(start));
        }
        let pair = |start: Option<usize>, middle: usize, end: Option<usize>| {
            let rank = self.tokens.get(&word[start?..end?])?.rank;
            Some(Reverse((rank, start?, middle, end?)))
        };
        let mut pairs: BinaryHeap<_> = (0..word.len()).filter_map(|at| pair(starts[at], at, ends[at])).collect();
        while let Some(Reverse((_, start, middle, end))) = pairs.pop() {
            // A better pair may have taken either half.
            if ends[start] == Some(middle) && ends[middle] == Some(end) {
                (ends[start], ends[middle], starts[end]) = (Some(end), None, Some(start));
                pairs.extend(pair(starts[start], start, Some(end)));
                pairs.extend(pair(Some(start), end, ends[end]));
            }
        }

        let mut start = 0;
        let first = ids.len();
        while let Some(end) = ends[start] {
            match self.tokens.get(&word[start..end]) {
                Some(token) => ids.push(token.id),
                None => {
                    for id in word[start..end].bytes().map(|byte| self.bytes[usize::from(byte)]) {
                        // A run of unknown characters is one token.
                        if Some(id) != self.unknown || ids[first..].last() != Some(&id) {
                            ids.push(id);
                        }
                    }
                }
            }
            start = end;
        }
    }
}
