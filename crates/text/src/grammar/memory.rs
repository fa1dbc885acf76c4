//! How much heap a grammar takes, and the limits that hold it to that.
//!
//! `llguidance` counts symbols, lexemes and fuel, and not bytes. The bytes for each are upper estimates, which
//! `tests/text/memory.rs` checks with a counting allocator.

use std::sync::LazyLock;

use llguidance::api::ParserLimits;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{CGrammar, Grammar as Rules, Parser};
use regex::Regex;
use serde_json::Value;

use super::Grammar;
use super::schema::MAX_OPTIONAL;
use crate::{Conversation, Error, Tool};

const MIN_COMPILE_BYTES: usize = 3 << 20;
const COMPILE_BYTES_PER_BYTE: usize = 384;
const MAX_COMPILE_BYTES: usize = 128 << 20;
/// The rules for a family's marks around a call or a parameter take as much as this many bytes of a schema.
const NOTATION_LEN: usize = 40;

/// The bytes that compiling takes for each byte of Lark, and for each symbol, lexeme and unit of fuel.
const BYTES_PER_SOURCE_BYTE: usize = 40;
const SYMBOL_BYTES: usize = 1450;
const LEXEME_BYTES: usize = 900;
const FUEL_BYTES: usize = 12;
/// The bytes that stay of each symbol and of each copy of a lexeme.
const KEPT_SYMBOL_BYTES: usize = 500;
const KEPT_LEXEME_BYTES: usize = 300;
/// The parser's history of a token, and of each item in the rows that it adds.
const HISTORY_BYTES: usize = 320;
const ROW_ITEM_BYTES: usize = 12;
/// Each byte of a key or of a counted string is a state of the lexer, and this many make a token.
const STATES_PER_TOKEN: usize = 5;

/// The heap that compiling may take.
#[derive(Clone, Copy)]
pub(super) struct CompileBudget {
    total: usize,
    left: usize,
}

impl CompileBudget {
    pub fn of_schemas(schema_len: usize) -> Self {
        let total = Grammar::compile_bytes(schema_len);
        Self { total, left: total }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        let limit = self.total >> 20;
        let refusal = || Error::grammar(format!("it grows past the limit of {limit} MiB for a schema of its size"));
        self.left = self.left.checked_sub(bytes).ok_or_else(refusal)?;
        Ok(())
    }

    /// The limits for the first half of compiling, which turns Lark into rules and lexemes.
    pub fn limits_for_rules(mut self, source: &str, defaults: &ParserLimits) -> Result<ParserLimits, Error> {
        self.spend(source.len() * BYTES_PER_SOURCE_BYTE)?;
        // Here fuel bounds only time: an expression that comes again is paid for, and not stored.
        let initial_lexer_fuel = self.total as u64 / 2;
        Ok(ParserLimits { max_grammar_size: self.total / SYMBOL_BYTES, initial_lexer_fuel, ..defaults.clone() })
    }

    /// The limits for the second half, which copies the rules as it optimizes them and builds the lexer, and for the
    /// answers.
    pub fn limits_for_lexer(
        mut self,
        source: &str,
        rules: &Rules,
        lexemes: &LexerSpec,
        defaults: &ParserLimits,
    ) -> Result<ParserLimits, Error> {
        let expressions = lexemes.regex_builder.exprset().num_bytes();
        self.spend(
            2 * source.len()
                + rules.num_symbols() * SYMBOL_BYTES
                + lexemes.lexemes.len() * LEXEME_BYTES
                + 12 * expressions,
        )?;
        Ok(ParserLimits {
            initial_lexer_fuel: (self.left / FUEL_BYTES) as u64,
            max_items_in_row: 8 * MAX_OPTIONAL,
            step_max_items: 500 * MAX_OPTIONAL,
            ..defaults.clone()
        })
    }
}

/// What a compiled grammar and its answers hold.
pub(super) struct Footprint {
    shared: usize,
    /// The bytes of an answer, before its first token.
    answer: usize,
    token: usize,
    /// The bytes for each state of the lexer that an answer passes, and how many there can be.
    state: usize,
    states: usize,
    /// By how many [`lexer_bytes`] an answer's lexer may grow at least before it is built anew.
    lexer_growth: usize,
}

impl Footprint {
    pub fn of(source: &str, symbols: usize, parser: &Parser) -> Self {
        static COUNTS: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"(?:Length":|\{(?:[0-9]+,)?)([0-9]{1,9})"#).expect("the pattern is valid"));
        let counted: usize = COUNTS.captures_iter(source).filter_map(|found| found[1].parse::<usize>().ok()).sum();
        let has_patterns = counted > 0 || source.contains("\"pattern") || source.contains("\"format\"");
        let lexer_growth = if has_patterns { 768 << 10 } else { 256 << 10 };
        let spec = parser.grammar().lexer_spec();
        let lexemes = spec.lexemes.len() * KEPT_LEXEME_BYTES + 2 * spec.regex_builder.exprset().num_bytes();
        let lexer = lexer_bytes(parser);
        Self {
            shared: source.len() + symbols * KEPT_SYMBOL_BYTES + 2 * lexemes + lexer,
            // Tables double as they grow, and for a moment there are two lexers.
            answer: 2 * (lexemes + lexer + lexer_growth),
            token: HISTORY_BYTES + widest_row(parser.grammar()) * ROW_ITEM_BYTES,
            state: 3 * (4 * parser.lexer_stats().alphabet_size + 200 + spec.lexemes.len() / 8),
            states: counted + source.len() / 2,
            lexer_growth,
        }
    }

    /// The size at which a new lexer is built anew. It rises with the answer, so the work stays in proportion to that.
    pub fn lexer_limit(&self, parser: &Parser) -> usize {
        let now = lexer_bytes(parser);
        now + self.lexer_growth.max(now / 2)
    }
}

/// The most symbols that the parser expects at once, as it does three for each optional property that may come next.
fn widest_row(grammar: &CGrammar) -> usize {
    let mut unvisited = vec![grammar.start()];
    // For each symbol, the last row that had it. Rows count from 1.
    let mut last_rows = vec![0; usize::from(u16::MAX)];
    let mut widest = 0;
    for row in 1_u32.. {
        let Some(first) = unvisited.pop() else { break };
        let mut agenda = Vec::from_iter((last_rows[first.as_index()] == 0).then_some(first));
        let mut width = 0;
        while let Some(symbol) = agenda.pop() {
            let last_row = std::mem::replace(&mut last_rows[symbol.as_index()], row);
            for &rule in grammar.rules_of(symbol).iter().filter(|_| last_row != row) {
                let symbols = grammar.rule_rhs(rule).0;
                let skippable = symbols.iter().take_while(|&&it| grammar.sym_data(it).is_nullable).count();
                let (expected, later) = symbols.split_at(symbols.len().min(skippable + 1));
                width += expected.len();
                agenda.extend(expected);
                unvisited.extend(later.iter().filter(|_| last_row == 0));
            }
        }
        widest = widest.max(width);
    }
    widest
}

/// What the lexer's tables hold, without their spare room.
pub(super) fn lexer_bytes(parser: &Parser) -> usize {
    let stats = parser.lexer_stats();
    // The lexer's own count leaves out each state's set of lexemes.
    stats.num_bytes + stats.num_states * (stats.num_regexps / 8 + 64)
}

impl Grammar {
    /// The most heap that it takes to compile a grammar. A grammar that would take more is refused. Pass the
    /// [`Self::schema_len`] of a schema or the [`Conversation::schema_len`] of a chat, which leave descriptions out.
    pub fn compile_bytes(schema_len: usize) -> usize {
        schema_len.saturating_mul(COMPILE_BYTES_PER_BYTE).saturating_add(MIN_COMPILE_BYTES).min(MAX_COMPILE_BYTES)
    }

    /// The bytes of a schema's JSON, without white space, descriptions and titles.
    pub fn schema_len(schema: &Value) -> usize {
        match schema {
            Value::Object(fields) => {
                let is_prose = |key: &str, value: &Value| matches!(key, "description" | "title") && value.is_string();
                let kept = fields.iter().filter(|(key, value)| !is_prose(key, value));
                1 + kept.map(|(key, value)| key.len() + 4 + Self::schema_len(value)).sum::<usize>()
            }
            Value::Array(items) => 1 + items.iter().map(|item| 1 + Self::schema_len(item)).sum::<usize>(),
            Value::String(text) => text.len() + 2,
            other => other.to_string().len(),
        }
    }

    /// An upper estimate of the heap that the grammar and its clones hold while no answer has started.
    pub fn shared_bytes(&self) -> usize {
        self.0.footprint.shared
    }

    /// An upper estimate of the heap that each answer holds once it has this many tokens. The parser keeps its history.
    pub fn answer_bytes(&self, tokens: usize) -> usize {
        let Footprint { answer, token, state, states, .. } = self.0.footprint;
        let passed = tokens.saturating_mul(STATES_PER_TOKEN).min(states);
        tokens.saturating_mul(token).saturating_add(answer + passed * state)
    }
}

impl Conversation {
    /// The length to give [`Grammar::compile_bytes`] for the conversation's schema and tools together.
    pub fn schema_len(&self) -> usize {
        let of_tool = |tool: &Tool| {
            let parameters = tool.function.get("parameters").filter(|_| self.enforces(tool)).unwrap_or(&Value::Null);
            let count = parameters["properties"].as_object().map_or(0, |properties| properties.len());
            tool.name().len() + Grammar::schema_len(parameters) + (1 + count) * NOTATION_LEN
        };
        self.tools
            .iter()
            .filter(|tool| tool.allowed)
            .map(of_tool)
            .chain(self.schema.iter().map(Grammar::schema_len))
            .sum()
    }
}
