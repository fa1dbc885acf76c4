//! How text is cut into words before byte-level BPE, and the names that GGUF gives to those ways.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::Error;

pub(crate) const DIGIT: &str = r"\p{N}";
pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The steps between a text and the words that BPE merges within.
#[derive(Debug, PartialEq)]
pub(crate) struct PreTokenizer {
    /// Whether text is first brought to Unicode's composed form, NFC.
    pub normalizes_nfc: bool,
    /// Each pattern in turn cuts the pieces so far at both ends of its matches.
    pub patterns: Vec<String>,
    /// Whether a word that is itself a token is taken whole, whatever the merges would give.
    pub ignore_merges: bool,
}

/// One meaning of `tokenizer.ggml.pre`.
pub(crate) struct NamedPreTokenizer {
    /// The first name is the one that we write.
    names: &'static [&'static str],
    normalizes_nfc: bool,
    patterns: &'static [&'static str],
    ignore_merges: bool,
    /// Whether a BOS is added where the file has no `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

const PLAIN: NamedPreTokenizer =
    NamedPreTokenizer { names: &[], normalizes_nfc: false, patterns: &[], ignore_merges: false, adds_bos: false };

const NAMED: &[NamedPreTokenizer] = &[
    NamedPreTokenizer { names: &["gpt-2"], patterns: &[GPT2], ..PLAIN },
    NamedPreTokenizer { names: &["smollm", "refact", "starcoder"], patterns: &[DIGIT, GPT2], ..PLAIN },
    NamedPreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[LLAMA3],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    NamedPreTokenizer { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], ..PLAIN },
    NamedPreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], normalizes_nfc: true, ..PLAIN },
    NamedPreTokenizer { names: &["qwen35"], patterns: &[QWEN35], normalizes_nfc: true, ..PLAIN },
    NamedPreTokenizer { names: &["gpt-4o"], patterns: &[O200K], ignore_merges: true, ..PLAIN },
    NamedPreTokenizer { names: &["stablelm2"], patterns: &[QWEN2], ..PLAIN },
    NamedPreTokenizer {
        names: &["tekken", "pixtral"],
        patterns: &[TEKKEN],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
];

impl NamedPreTokenizer {
    pub fn find(name: &str) -> Result<&'static Self, Error> {
        NAMED.iter().find(|named| named.names.contains(&name)).ok_or_else(|| {
            let known: Vec<&str> = NAMED.iter().flat_map(|named| named.names).copied().collect();
            Error::Unsupported {
                what: format!("the pre-tokenizer {name:?}"),
                supported: format!("one of {}", known.join(", ")),
            }
        })
    }

    pub fn pre_tokenizer(&self) -> PreTokenizer {
        let patterns = self.patterns.iter().map(|&pattern| pattern.into()).collect();
        PreTokenizer { normalizes_nfc: self.normalizes_nfc, patterns, ignore_merges: self.ignore_merges }
    }
}

impl PreTokenizer {
    /// The value of `tokenizer.ggml.pre` that means exactly these steps.
    pub fn name(&self) -> Result<&'static str, Error> {
        let named = NAMED.iter().find(|named| named.pre_tokenizer() == *self);
        named.map(|named| named.names[0]).ok_or(Error::UnnamedSplitting)
    }
}

/// Takes a run of white space, less its last character if anything follows: that one leads the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";

/// One of a [`PreTokenizer`]'s patterns, compiled.
pub(crate) enum Pattern {
    /// An automaton for all that comes before [`SPACES`], which is the only look-ahead that most patterns have.
    BeforeSpaces(Regex),
    /// Any other pattern. This engine backtracks, and gives up on a word of about a million characters.
    Backtracking(fancy_regex::Regex),
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self, Error> {
        let known = NAMED.iter().any(|named| named.patterns.contains(&pattern));
        match pattern.strip_suffix(SPACES).filter(|_| known) {
            Some(start) => Regex::new(start).map(Self::BeforeSpaces).map_err(Error::damaged),
            None => fancy_regex::Regex::new(pattern).map(Self::Backtracking).map_err(Error::damaged),
        }
    }

    /// Gives `each` the pieces of `text`, cut at both ends of every match.
    pub fn cut(&self, text: &str, mut each: impl FnMut(&str) -> Result<(), Error>) -> Result<(), Error> {
        let mut done = 0;
        let mut cut_at = |end: usize| match &text[std::mem::replace(&mut done, end)..end] {
            "" => Ok(()),
            piece => each(piece),
        };
        match self {
            Self::BeforeSpaces(regex) => {
                let mut end = 0;
                while end < text.len() {
                    let found = regex.search(&Input::new(text).range(end..).anchored(Anchored::Yes));
                    end = found.map_or_else(|| end + spaces(&text[end..]), |found| found.end());
                    cut_at(end)?;
                }
            }
            Self::Backtracking(regex) => {
                for found in regex.find_iter(text) {
                    let found = found.map_err(Error::damaged)?;
                    cut_at(found.start()).and_then(|()| cut_at(found.end()))?;
                }
            }
        }
        cut_at(text.len())
    }
}

/// The length of what [`SPACES`] matches at the start of `text`. The named patterns leave it nothing else.
fn spaces(text: &str) -> usize {
    match text.char_indices().skip(1).find(|(_, character)| !character.is_whitespace()) {
        Some((end, _)) => text[..end].char_indices().skip(1).last().map_or(end, |(last, _)| last),
        None => text.len(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::{NAMED, Pattern};

    const PARTS: &[&str] =
        &[" ", " ", "\n", "\r", "\t", "\u{a0}", "\u{3000}", "a", "B", "'S", "'ll", "1", "²", "/", ".", "字", "\u{301}"];

    fn pieces(pattern: &Pattern, text: &str) -> Vec<String> {
        let mut pieces = Vec::new();
        let keep = |piece: &str| {
            pieces.push(piece.to_owned());
            Ok(())
        };
        pattern.cut(text, keep).unwrap();
        pieces
    }

    #[test]
    fn the_automaton_cuts_where_backtracking_does() {
        for pattern in NAMED.iter().filter_map(|named| named.patterns.last()) {
            let automaton = Pattern::new(pattern).unwrap();
            assert!(matches!(automaton, Pattern::BeforeSpaces(_)));
            let backtracking = Pattern::Backtracking(fancy_regex::Regex::new(pattern).unwrap());
            let config = ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
            let same = |parts: Vec<&str>| {
                prop_assert_eq!(pieces(&automaton, &parts.concat()), pieces(&backtracking, &parts.concat()));
                Ok(())
            };
            TestRunner::new(config).run(&vec(select(PARTS), 0..12), same).unwrap();
        }
    }
}
