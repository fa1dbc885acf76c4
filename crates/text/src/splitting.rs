//! How text is cut into words before BPE, and the names that GGUF gives to those ways.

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
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The steps between a text and the words that BPE merges within.
#[derive(Debug, PartialEq)]
pub(crate) struct Splitting {
    /// Whether text is first brought to Unicode's composed form, NFC.
    pub composes: bool,
    /// Each in turn cuts the pieces so far at both ends of its matches.
    pub patterns: Vec<String>,
    /// Whether a word that is itself a token is taken whole, whatever the merges would give.
    pub whole_words: bool,
}

/// One meaning of `tokenizer.ggml.pre`.
pub(crate) struct Named {
    /// The first is the one that we write.
    names: &'static [&'static str],
    composes: bool,
    patterns: &'static [&'static str],
    whole_words: bool,
    /// Holds where the file has no `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

const PLAIN: Named = Named { names: &[], composes: false, patterns: &[], whole_words: false, adds_bos: false };

const NAMED: &[Named] = &[
    Named { names: &["gpt-2"], patterns: &[GPT2], ..PLAIN },
    Named { names: &["smollm", "refact", "starcoder"], patterns: &[DIGIT, GPT2], ..PLAIN },
    Named {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[LLAMA3],
        whole_words: true,
        adds_bos: true,
        ..PLAIN
    },
    Named { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], ..PLAIN },
    Named { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], composes: true, ..PLAIN },
    Named { names: &["stablelm2"], patterns: &[QWEN2], ..PLAIN },
    Named { names: &["tekken", "pixtral"], patterns: &[TEKKEN], whole_words: true, adds_bos: true, ..PLAIN },
];

impl Named {
    pub fn find(name: &str) -> Result<&'static Self, Error> {
        NAMED.iter().find(|named| named.names.contains(&name)).ok_or_else(|| {
            let known: Vec<&str> = NAMED.iter().flat_map(|named| named.names).copied().collect();
            Error::Unsupported {
                what: format!("the pre-tokenizer {name:?}"),
                supported: format!("one of {}", known.join(", ")),
            }
        })
    }

    pub fn splitting(&self) -> Splitting {
        let patterns = self.patterns.iter().map(|&pattern| pattern.into()).collect();
        Splitting { composes: self.composes, patterns, whole_words: self.whole_words }
    }
}

impl Splitting {
    /// The value of `tokenizer.ggml.pre` that means exactly these steps.
    pub fn name(&self) -> Result<&'static str, Error> {
        let named = NAMED.iter().find(|named| named.splitting() == *self);
        named.map(|named| named.names[0]).ok_or(Error::UnnamedSplitting)
    }
}
