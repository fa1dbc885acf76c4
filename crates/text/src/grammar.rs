//! Grammars that an answer must follow, through `llguidance`.

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::tokenizer::Cutter;
use crate::{Error, Tokenizer};

/// A grammar that has been compiled for one tokenizer. Clones share it.
#[derive(Clone)]
pub struct Grammar(Arc<(String, Matcher, Arc<Cutter>)>);

/// How far one answer has come in its [`Grammar`].
pub struct Constraint {
    matcher: Matcher,
    end: u32,
}

impl Grammar {
    /// The most bytes in a grammar's source, or in a schema without its white space.
    pub const MAX_BYTES: usize = 1 << 20;

    pub(crate) fn check_size(bytes: usize) -> Result<(), Error> {
        let too_large = || Error::grammar(format!("it is larger than the limit of {} bytes", Self::MAX_BYTES));
        (bytes <= Self::MAX_BYTES).then_some(()).ok_or_else(too_large)
    }

    /// JSON on one line that is valid under `schema`. A keyword that cannot be enforced is refused.
    pub fn json(tokenizer: &Tokenizer, schema: &Value) -> Result<Self, Error> {
        Self::lark(tokenizer, &format!("start: {}", json_rule(schema)?))
    }

    /// From `llguidance`'s dialect of Lark, in which `<[ID]>` is a control token.
    pub fn lark(tokenizer: &Tokenizer, source: &str) -> Result<Self, Error> {
        Self::check_size(source.len())?;
        let compiler = tokenizer.compiler.get_or_init(|| compiler(tokenizer)).as_ref().map_err(Error::grammar)?;
        let parser = compiler.create_parser(TopLevelGrammar::from_lark(source.into())).map_err(Error::grammar)?;
        let matcher = Matcher::new(Ok(parser));
        // Some faults show only when the first token is due.
        matcher.deep_clone().compute_mask_or_eos().map_err(Error::grammar)?;
        Ok(Self(Arc::new((source.into(), matcher, tokenizer.cutter.clone()))))
    }

    /// Itself, or if it was compiled for another tokenizer, the same for this one.
    pub fn with(self, tokenizer: &Tokenizer) -> Result<Self, Error> {
        if Arc::ptr_eq(&self.0.2, &tokenizer.cutter) { Ok(self) } else { Self::lark(tokenizer, self.source()) }
    }

    /// What [`Self::lark`] makes it from.
    pub fn source(&self) -> &str {
        &self.0.0
    }

    pub fn start(&self) -> Constraint {
        // A lexer of its own keeps other answers from using up its limits.
        let matcher = self.0.1.deep_clone();
        Constraint { end: matcher.tok_env().expect("it has compiled").eos_token(), matcher }
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grammar").field(&self.source()).finish()
    }
}

impl Constraint {
    /// Sets the logit of each token that may not come next to minus infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(Error::grammar)?;
        for (chunk, word) in logits.chunks_mut(32).zip(allowed.as_slice().iter().chain(std::iter::repeat(&0))) {
            for (bit, logit) in chunk.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    /// Moves past tokens, none of which may be an end token.
    pub fn accept(&mut self, ids: &[u32]) -> Result<(), Error> {
        self.matcher.consume_tokens(ids).map_err(Error::grammar)
    }

    /// Moves past the tokens that must come next, and returns them. If nothing may follow them, the last is an
    /// end token.
    pub fn take_forced(&mut self) -> Result<Vec<u32>, Error> {
        let mut ids = if self.matcher.is_stopped() { Vec::new() } else { self.matcher.consume_ff_tokens() };
        ids.extend(self.matcher.is_stopped().then_some(self.end));
        self.matcher.get_error().map_or(Ok(ids), |cause| Err(Error::grammar(cause)))
    }
}

/// Fixed white space lets a key be forced whole, and leaves a model no way to pad for ever.
pub(crate) fn json_rule(schema: &Value) -> Result<String, Error> {
    let mut schema = match schema {
        Value::Object(fields) => fields.clone(),
        Value::Bool(true) => Default::default(),
        _ => return Err(Error::grammar("a schema must be a JSON object")),
    };
    let layout = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema.insert("x-guidance".into(), layout);
    Ok(format!("%json {}", Value::Object(schema)))
}

fn compiler(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let ids = 0..tokenizer.vocabulary_size() as u32;
    let ends: Vec<u32> = tokenizer.ends.iter().copied().filter(|id| ids.contains(id)).collect();
    let &end = ends.first().ok_or("this model has no token that ends an answer")?;
    let word = |id: u32| match tokenizer.bytes(id) {
        bytes if tokenizer.is_control(id) || ends.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
        bytes => bytes.to_vec(),
    };
    let trie = TokTrie::from(&TokRxInfo::new(ids.end, end), &ids.map(word).collect::<Vec<_>>()).with_eos_tokens(&ends);
    let words: TokEnv = Arc::new(Words { trie, cutter: tokenizer.cutter.clone(), adds_space: tokenizer.adds_space });
    let mut compiler = ParserFactory::new_simple(&words).map_err(|error| error.to_string())?;
    // Its verbose errors quote the answer.
    compiler.quiet().limits_mut().verbose_errors = false;
    Ok(compiler)
}

/// A tokenizer as `llguidance` sees it.
struct Words {
    trie: TokTrie,
    cutter: Arc<Cutter>,
    adds_space: bool,
}

impl Words {
    fn encode(&self, text: &str) -> Option<Vec<u32>> {
        // A line of its own takes the space that SentencePiece puts before a text.
        let lead = if self.adds_space { "\n" } else { "" };
        let mut ids = self.cutter.encode(&format!("{lead}{text}"), &Default::default()).ok()?;
        if self.adds_space {
            ids.drain(..=ids.iter().position(|&id| self.trie.token(id).ends_with(b"\n"))?);
        }
        ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes()).then_some(ids)
    }
}

impl TokenizerEnv for Words {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The model's own tokens where they spell exactly these bytes, and else the longest that do.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let own = str::from_utf8(bytes).ok().and_then(|text| self.encode(text));
        own.unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
