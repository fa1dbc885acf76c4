//! A tokenizer as `llguidance` sees it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::Tokenizer;
use crate::tokenizer::TextEncoder;

pub(super) fn parser_factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let ids = 0..tokenizer.vocabulary_size() as u32;
    let is_suppressed = |id: &u32| tokenizer.suppressed().binary_search(id).is_ok();
    let ends: Vec<u32> = tokenizer.ends.iter().copied().filter(|id| ids.contains(id) && !is_suppressed(id)).collect();
    let &end = ends.first().ok_or("this model has no token that ends an answer")?;
    let token_bytes = |id: u32| match tokenizer.bytes(id) {
        // A token that spells nothing is never allowed, nor forced.
        _ if is_suppressed(&id) => Vec::new(),
        bytes if tokenizer.is_control(id) || ends.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
        bytes => bytes.to_vec(),
    };
    let trie =
        TokTrie::from(&TokRxInfo::new(ids.end, end), &ids.map(token_bytes).collect::<Vec<_>>()).with_eos_tokens(&ends);
    let env: TokEnv =
        Arc::new(TokenEnv { trie, text_encoder: tokenizer.text_encoder.clone(), adds_space: tokenizer.adds_space });
    let mut parser_factory = ParserFactory::new_simple(&env).map_err(|error| error.to_string())?;
    // The parser's verbose errors quote the answer.
    parser_factory.quiet().limits_mut().verbose_errors = false;
    Ok(parser_factory)
}

struct TokenEnv {
    trie: TokTrie,
    text_encoder: Arc<TextEncoder>,
    adds_space: bool,
}

impl TokenEnv {
    fn encode(&self, text: &str) -> Option<Vec<u32>> {
        // A line of its own takes the space that SentencePiece puts before a text.
        let lead = if self.adds_space { "\n" } else { "" };
        let mut ids = self.text_encoder.encode(&format!("{lead}{text}"), &Default::default()).ok()?;
        if self.adds_space {
            ids.drain(..=ids.iter().position(|&id| self.trie.token(id).ends_with(b"\n"))?);
        }
        ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes()).then_some(ids)
    }
}

impl TokenizerEnv for TokenEnv {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The model's own tokens where they spell exactly these bytes, and else the longest that do.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let own = str::from_utf8(bytes).ok().and_then(|text| self.encode(text));
        own.unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
