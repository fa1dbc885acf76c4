//! Reads Kimi's `tiktoken.model`, which has a line for each token: its bytes in Base64, and its rank.

use std::collections::HashSet;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::Error;
use crate::byte_level::alphabet;
use crate::pre_tokenizer::NamedPreTokenizer;
use crate::vocabulary::{Merges, Scheme, Token, Vocabulary, set_token};

/// The file does not say how text is cut into words. Kimi's class, by this name in `tokenizer_config.json`, does.
pub(crate) const KIMI_CLASS: &str = "TikTokenTokenizer";
/// Four times the longest token in use. The search for a token's merges takes the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

pub(crate) fn read(path: &Path, text: &str) -> Result<Vocabulary, Error> {
    let alphabet = alphabet();
    let entry = |line: &str| -> Option<(String, u32)> {
        let (encoded, rank) = line.split_once(' ')?;
        let bytes = STANDARD.decode(encoded).ok().filter(|bytes| bytes.len() <= MAX_TOKEN_BYTES)?;
        Some((bytes.into_iter().map(|byte| alphabet[usize::from(byte)]).collect(), rank.parse().ok()?))
    };
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty()) {
        let malformed =
            || Error::File { path: path.into(), cause: format!("line {number} is not a token and its rank") };
        let (spelling, rank) = entry(line).ok_or_else(malformed)?;
        set_token(&mut tokens, rank, Token::Normal(spelling))?;
    }
    let scheme = Scheme::ByteLevel(NamedPreTokenizer::find("kimi-k2")?.pre_tokenizer(), merges(&tokens));
    Ok(Vocabulary::new(tokens, scheme))
}

/// tiktoken joins any two neighbours that spell a token, and first those whose token has the lowest rank.
fn merges(tokens: &[Token]) -> Merges {
    let spellings = tokens.iter().filter_map(Token::spelling);
    let known: HashSet<&str> = spellings.clone().collect();
    let halves = spellings.flat_map(|whole| whole.char_indices().skip(1).map(|(at, _)| whole.split_at(at)));
    let mergeable = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
    mergeable.map(|(left, right)| (left.into(), right.into())).collect()
}
