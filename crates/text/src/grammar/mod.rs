//! Grammars that an answer must follow, through `llguidance`.

mod keywords;
mod lookahead;
mod memory;
mod oneof;
mod pattern;
mod scalar;
mod schema;
mod token_env;

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::Parser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::InferenceCapabilities;
use llguidance::{Logger, Matcher, TokenParser};
use serde_json::{Value, json};

pub(crate) use self::keywords::has_type;
use self::memory::{CompileBudget, Footprint};
pub(crate) use self::schema::resolve;
use crate::tokenizer::TextEncoder;
use crate::{Error, Tokenizer};

/// A grammar that has been compiled for one tokenizer. Clones share it.
#[derive(Clone)]
pub struct Grammar(Arc<Compiled>);

struct Compiled {
    source: String,
    /// The parser before an answer's first token.
    parser: TokenParser,
    text_encoder: Arc<TextEncoder>,
    footprint: Footprint,
}

/// How far one answer has come in its [`Grammar`].
pub struct Constraint {
    grammar: Grammar,
    matcher: Matcher,
    /// Shares the matcher's lexer, whose size the matcher does not tell.
    lexer_probe: Parser,
    /// The size at which the lexer is built anew.
    lexer_limit: usize,
    answer: Vec<u32>,
}

impl Grammar {
    /// The most bytes in a grammar's source, or in a schema without its white space.
    pub const MAX_BYTES: usize = 1 << 20;

    pub(crate) fn check_size(bytes: usize) -> Result<(), Error> {
        let too_large = || Error::grammar(format!("it is larger than the limit of {} bytes", Self::MAX_BYTES));
        (bytes <= Self::MAX_BYTES).then_some(()).ok_or_else(too_large)
    }

    /// The grammar of JSON on one line that is valid under `schema`. A keyword that constrains and cannot be enforced
    /// is refused.
    pub fn json(tokenizer: &Tokenizer, schema: &Value) -> Result<Self, Error> {
        Self::for_schemas(tokenizer, &format!("start: {}", json_rule(schema)?), Self::schema_len(schema))
    }

    /// Compiles `llguidance`'s dialect of Lark, in which `<[ID]>` is a control token.
    pub fn lark(tokenizer: &Tokenizer, source: &str) -> Result<Self, Error> {
        Self::for_schemas(tokenizer, source, usize::MAX)
    }

    /// Compiles Lark that stands for schemas of `schema_len` bytes, within the [`Self::compile_bytes`] of those.
    pub(crate) fn for_schemas(tokenizer: &Tokenizer, source: &str, schema_len: usize) -> Result<Self, Error> {
        Self::check_size(source.len())?;
        let factory = tokenizer
            .parser_factory
            .get_or_init(|| token_env::parser_factory(tokenizer))
            .as_ref()
            .map_err(Error::grammar)?;
        let budget = CompileBudget::of_schemas(schema_len);
        let limits = budget.limits_for_rules(source, factory.limits())?;
        let lark = GrammarInit::Serialized(TopLevelGrammar::from_lark(source.into()));
        let build = AssertUnwindSafe(|| lark.to_internal(Some(factory.tok_env().clone()), limits));
        let (rules, lexemes) = catch_unwind(build).map_err(Error::grammar)?;
        let limits = budget.limits_for_lexer(source, &rules, &lexemes, factory.limits())?;
        let symbols = rules.num_symbols();
        let rules = GrammarInit::Internal(rules, lexemes);
        let parser = factory
            .create_parser_from_init_ext(rules, Logger::new(0, 0), InferenceCapabilities::default(), limits)
            .map_err(Error::grammar)?;
        let footprint = Footprint::of(source, symbols, &parser.parser);
        let compiled =
            Compiled { source: source.into(), parser, text_encoder: tokenizer.text_encoder.clone(), footprint };
        let grammar = Self(Arc::new(compiled));
        // Some faults show only when the first token is due.
        grammar.start().matcher.compute_mask_or_eos().map_err(Error::grammar)?;
        Ok(grammar)
    }

    /// This grammar, compiled again if it was compiled for another tokenizer.
    pub fn with(self, tokenizer: &Tokenizer) -> Result<Self, Error> {
        if Arc::ptr_eq(&self.0.text_encoder, &tokenizer.text_encoder) {
            Ok(self)
        } else {
            Self::lark(tokenizer, self.source())
        }
    }

    /// The Lark from which [`Self::lark`] compiles this grammar.
    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub fn start(&self) -> Constraint {
        // A lexer of its own keeps other answers from using up its limits.
        let parser = self.0.parser.deep_clone();
        let lexer_probe = parser.parser.clone();
        let lexer_limit = self.0.footprint.lexer_limit(&lexer_probe);
        Constraint {
            grammar: self.clone(),
            matcher: Matcher::new(Ok(parser)),
            lexer_probe,
            lexer_limit,
            answer: Vec::new(),
        }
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
        if memory::lexer_bytes(&self.lexer_probe) > self.lexer_limit {
            self.rebuild()?;
        }
        let allowed = self.matcher.compute_mask_or_eos().map_err(Error::grammar)?;
        for (chunk, &word) in logits.chunks_mut(32).zip(allowed.as_slice().iter().chain(std::iter::repeat(&0))) {
            match word {
                0 => chunk.fill(f32::NEG_INFINITY),
                u32::MAX => {}
                _ => {
                    for (bit, logit) in chunk.iter_mut().enumerate() {
                        *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                    }
                }
            }
        }
        Ok(())
    }

    /// How many of these tokens may come next, one after another. It moves past none.
    pub fn allowed(&mut self, ids: &[u32]) -> usize {
        // An id beyond the tokenizer's would fail the matcher for good.
        let vocabulary = self.grammar.0.parser.token_env.tok_trie().vocab_size();
        let known = ids.iter().take_while(|&&id| (id as usize) < vocabulary).count();
        self.matcher.validate_tokens(&ids[..known]).unwrap_or(0)
    }

    /// The lexer keeps a state for every way that a mask has tried. A new one has only those that the answer took.
    fn rebuild(&mut self) -> Result<(), Error> {
        let answer = std::mem::take(&mut self.answer);
        *self = self.grammar.start();
        self.accept(&answer)?;
        self.lexer_limit = self.grammar.0.footprint.lexer_limit(&self.lexer_probe);
        Ok(())
    }

    /// Moves past tokens, none of which may be an end token.
    pub fn accept(&mut self, ids: &[u32]) -> Result<(), Error> {
        self.answer.extend(ids);
        self.matcher.consume_tokens(ids).map_err(Error::grammar)
    }

    /// Moves past the tokens that must come next, and returns them. If nothing may follow them, the last is an
    /// end token.
    pub fn take_forced(&mut self) -> Result<Vec<u32>, Error> {
        let mut ids = if self.matcher.is_stopped() { Vec::new() } else { self.matcher.consume_ff_tokens() };
        self.answer.extend(&ids);
        ids.extend(self.matcher.is_stopped().then(|| self.grammar.0.parser.token_env.eos_token()));
        self.matcher.get_error().map_or(Ok(ids), |cause| Err(Error::grammar(cause)))
    }
}

/// The Lark for JSON that is valid under `schema`.
pub(crate) fn json_rule(schema: &Value) -> Result<String, Error> {
    lower(schema).map(lowered_rule)
}

/// The schema that means the same, and in which each part is one reference, one choice or one type.
pub(crate) fn lower(schema: &Value) -> Result<Value, Error> {
    if !schema.is_object() && *schema != true {
        return Err(Error::grammar("a schema must be a JSON object"));
    }
    let schema_len = Grammar::schema_len(schema);
    Grammar::check_size(schema_len)?;
    schema::lower(schema, CompileBudget::of_schemas(schema_len))
}

/// Fixed white space lets a key be forced whole, and leaves a model no way to pad for ever.
pub(crate) fn lowered_rule(mut lowered: Value) -> String {
    lowered["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    format!("%json {lowered}")
}
