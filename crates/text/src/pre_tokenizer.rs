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
pub(crate) const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Tekken's later form, whose numbers are cut as [`THOUSANDS`] has it.
const TEKKEN_THOUSANDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Laguna cuts before each match of this pattern.
pub(crate) const LINE_BREAKS: &str = r"(?:\r?\n)+(?!\r?\n)";

// DeepSeek's patterns have the line breaks themselves, where the others have escapes.
const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"##,
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ),
];
const DEEPSEEK_CODER: &[&str] = &["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, DIGIT];
const DEEPSEEK_LLM: &[&str] = &["[\r\n]", DEEPSEEK_CASED, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_ASIAN, DIGIT];
const DEEPSEEK_ASIAN: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_PUNCTUATION: &str = "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+";
const DEEPSEEK_CASED: &str = concat!(
    "\\s?[A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}",
    "\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}",
    "\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}",
    "\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}",
    "\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}",
    "\u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}",
    "\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}",
    "\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}",
    "\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}",
    "\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}",
    "\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}",
    "\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}]+",
);

/// The steps between a text and the words that BPE merges within.
#[derive(Debug, PartialEq)]
pub(crate) struct PreTokenizer {
    /// Whether text is first brought to Unicode's composed form, NFC.
    pub normalizes_nfc: bool,
    /// Whether text is then cut before each run of line breaks.
    pub cuts_lines: bool,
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
    cuts_lines: bool,
    patterns: &'static [&'static str],
    ignore_merges: bool,
    /// Whether a BOS is added where the file has no `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

const PLAIN: NamedPreTokenizer = NamedPreTokenizer {
    names: &[],
    normalizes_nfc: false,
    cuts_lines: false,
    patterns: &[],
    ignore_merges: false,
    adds_bos: false,
};

/// A name means what its models' own tokenizers do. llama.cpp differs on rare text: it composes no characters, merges
/// within every word of `smaug-bpe`, `gpt-4o` and `kimi-k2`, and has simpler patterns for Kimi and for Laguna's lines.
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
    // SmolLM3 has Llama 3's vocabulary with no BOS, which the converter calls `smaug-bpe`.
    NamedPreTokenizer { names: &["glm4", "glm5", "smaug-bpe"], patterns: &[LLAMA3], ignore_merges: true, ..PLAIN },
    NamedPreTokenizer { names: &["dbrx", "chatglm-bpe"], patterns: &[LLAMA3], ..PLAIN },
    NamedPreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], normalizes_nfc: true, ..PLAIN },
    NamedPreTokenizer { names: &["qwen35"], patterns: &[QWEN35], normalizes_nfc: true, ..PLAIN },
    NamedPreTokenizer { names: &["gpt-4o", "llama4"], patterns: &[O200K], ignore_merges: true, ..PLAIN },
    NamedPreTokenizer { names: &["stablelm2"], patterns: &[QWEN2], ..PLAIN },
    NamedPreTokenizer {
        names: &["tekken", "pixtral", "nemotron-3.5-embed"],
        patterns: &[TEKKEN],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    NamedPreTokenizer {
        names: &["tekken-num3"],
        patterns: &[TEKKEN_THOUSANDS],
        ignore_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    // The converter calls DeepSeek V4's vocabulary `joyai-llm`.
    NamedPreTokenizer { names: &["deepseek-v3", "joyai-llm"], patterns: DEEPSEEK_V3, ..PLAIN },
    NamedPreTokenizer { names: &["deepseek-llm"], patterns: DEEPSEEK_LLM, ..PLAIN },
    NamedPreTokenizer { names: &["deepseek-coder"], patterns: DEEPSEEK_CODER, ..PLAIN },
    NamedPreTokenizer { names: &["kimi-k2"], patterns: &[KIMI], ignore_merges: true, ..PLAIN },
    NamedPreTokenizer { names: &["minimax-m2"], patterns: &[O200K], normalizes_nfc: true, ..PLAIN },
    NamedPreTokenizer { names: &["laguna"], patterns: &[QWEN2], cuts_lines: true, ..PLAIN },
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
        let Self { normalizes_nfc, cuts_lines, ignore_merges, .. } = *self;
        let patterns = self.patterns.iter().map(|&pattern| pattern.into()).collect();
        PreTokenizer { normalizes_nfc, cuts_lines, patterns, ignore_merges }
    }
}

impl PreTokenizer {
    /// The value of `tokenizer.ggml.pre` that means exactly these steps.
    pub fn name(&self) -> Result<&'static str, Error> {
        let named = NAMED.iter().find(|named| named.pre_tokenizer() == *self);
        named.map(|named| named.names[0]).ok_or(Error::UnnamedSplitting)
    }

    /// The steps that cut a text, in their order.
    pub fn compile(&self) -> Result<Vec<Pattern>, Error> {
        let mut steps = Vec::new();
        if self.cuts_lines {
            steps.push(Pattern::Starts(Regex::new(r"(?:\r?\n)+").map_err(Error::damaged)?));
        }
        for pattern in &self.patterns {
            let known = NAMED.iter().any(|named| named.patterns.contains(&pattern.as_str()));
            let Some(start) = pattern.strip_suffix(SPACES).filter(|_| known) else {
                steps.push(Pattern::Backtracking(fancy_regex::Regex::new(pattern).map_err(Error::damaged)?));
                continue;
            };
            let automaton = Regex::new(&start.replace(THOUSANDS, r"\p{N}+")).map_err(Error::damaged)?;
            steps.push(Pattern::BeforeSpaces(automaton));
            steps.extend(start.contains(THOUSANDS).then_some(Pattern::Thousands));
        }
        Ok(steps)
    }
}

/// Takes a run of white space, less its last character if anything follows: that one leads the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";
/// Takes a number's digits in threes, counted from its end.
const THOUSANDS: &str = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}";

/// One of a [`PreTokenizer`]'s steps, compiled.
pub(crate) enum Pattern {
    /// An automaton for all that comes before [`SPACES`], which is the only look-ahead that most patterns have.
    BeforeSpaces(Regex),
    /// Cuts only at the start of each match.
    Starts(Regex),
    /// Cuts a piece that is a number as [`THOUSANDS`] does, in linear time.
    Thousands,
    /// Any other pattern. With a look-ahead this engine backtracks, and gives up on a word of a million characters.
    Backtracking(fancy_regex::Regex),
}

impl Pattern {
    /// Gives `each` the pieces of `text`, cut at both ends of every match.
    pub fn cut(&self, text: &str, mut each: impl FnMut(&str) -> Result<(), Error>) -> Result<(), Error> {
        let mut done = 0;
        let mut cut_at = |end: usize| match &text[std::mem::replace(&mut done, end)..end] {
            "" => Ok(()),
            piece => each(piece),
        };
        match self {
            Self::BeforeSpaces(regex) => {
                let mut start = 0;
                while let Some(first) = text[start..].chars().next() {
                    let end = match regex.search(&Input::new(text).range(start..).anchored(Anchored::Yes)) {
                        Some(found) => found.end(),
                        None if first.is_whitespace() => start + spaces(&text[start..]),
                        None => {
                            start += first.len_utf8();
                            continue;
                        }
                    };
                    cut_at(start).and_then(|()| cut_at(end))?;
                    start = end;
                }
            }
            Self::Starts(regex) => regex.find_iter(text).try_for_each(|found| cut_at(found.start()))?,
            Self::Thousands if text.chars().all(char::is_numeric) => {
                let mut starts = text.char_indices().skip(text.chars().count() % 3).step_by(3);
                starts.try_for_each(|(start, _)| cut_at(start))?;
            }
            Self::Thousands => {}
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

/// The length of what [`SPACES`] matches at the start of `text`, which starts with white space.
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

    use super::{NAMED, Pattern, PreTokenizer, SPACES};

    const PARTS: &[&str] = &[
        " ", " ", "\n", "\r", "\t", "\u{a0}", "\u{3000}", "a", "B", "'S", "'ll", "1", "234", "²", "/", ".", "字",
        "\u{301}", "\u{200d}",
    ];

    fn pieces(steps: &[Pattern], text: &str) -> Vec<String> {
        let Some((first, later)) = steps.split_first() else { return vec![text.to_owned()] };
        let mut all = Vec::new();
        let keep = |piece: &str| {
            all.extend(pieces(later, piece));
            Ok(())
        };
        first.cut(text, keep).unwrap();
        all
    }

    #[test]
    fn the_automaton_cuts_where_backtracking_does() {
        let mut patterns: Vec<&str> = NAMED.iter().flat_map(|named| named.patterns).copied().collect();
        patterns.retain(|pattern| pattern.ends_with(SPACES));
        patterns.sort_unstable();
        patterns.dedup();
        for pattern in patterns {
            let alone = PreTokenizer { patterns: vec![pattern.into()], ..NAMED[0].pre_tokenizer() };
            let automaton = alone.compile().unwrap();
            assert!(matches!(automaton[0], Pattern::BeforeSpaces(_)));
            let backtracking = [Pattern::Backtracking(fancy_regex::Regex::new(pattern).unwrap())];
            let config = ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
            let same = |parts: Vec<&str>| {
                prop_assert_eq!(pieces(&automaton, &parts.concat()), pieces(&backtracking, &parts.concat()));
                Ok(())
            };
            TestRunner::new(config).run(&vec(select(PARTS), 0..12), same).unwrap();
        }
    }
}
