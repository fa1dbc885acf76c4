//! Takes lookaheads out of patterns, since a schema in `llguidance` can have none.
//!
//! A lookahead is an intersection with all that follows it, or with the complement. `derivre` gives the automaton of
//! such an expression, and eliminating its states one by one gives a plain pattern again.

use std::collections::{BTreeMap, BTreeSet};

use fancy_regex::{Assertion, Expr, LookAround};
use llguidance::derivre::{RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

use super::memory::CompileBudget;
use super::pattern::{charge, invalid_pattern};
use crate::Error;

const MAX_STATES: usize = 256;
const MAX_FUEL: u64 = 100_000;
/// The most bytes of the pattern that results, and of the pieces that are copied on the way to it.
const MAX_BYTES: usize = 16 << 10;
const TOO_INTRICATE: &str = "its lookaheads are too intricate";

/// Plain patterns that together mean `source`. Each lookahead at the start becomes one, which keeps automata small.
pub(super) fn split(source: &str, budget: &mut CompileBudget) -> Result<Vec<String>, Error> {
    let parsed = Expr::parse_tree(source).map_err(|cause| invalid_pattern(source, cause))?.expr;
    let start = Expr::Assertion(Assertion::StartText);
    let mut conditions = Vec::new();
    match parsed {
        Expr::Concat(mut items) if items.first() == Some(&start) => {
            while let Some(Expr::LookAround(body, kind)) = items.get(1) {
                let own = if *kind == LookAround::LookAhead { (**body).clone() } else { items[1].clone() };
                conditions.push(Expr::Concat(vec![start.clone(), own]));
                items.remove(1);
            }
            conditions.push(Expr::Concat(items));
        }
        whole => conditions.push(whole),
    }
    let mut patterns = Vec::new();
    for condition in &conditions {
        let pattern = if is_plain(condition, true) { Ok(text_of(condition)) } else { rewrite(&[condition]) };
        patterns.push(pattern.map_err(|cause| invalid_pattern(source, cause))?);
        budget.spend(MAX_BYTES)?;
        charge(&patterns[patterns.len() - 1], budget)?;
    }
    Ok(patterns)
}

/// One pattern that means all of `sources`.
pub(super) fn join(sources: &[String], budget: &mut CompileBudget) -> Result<String, Error> {
    let parse = |source: &String| Ok(Expr::parse_tree(source).map_err(|cause| invalid_pattern(source, cause))?.expr);
    let parsed = sources.iter().map(parse).collect::<Result<Vec<_>, Error>>()?;
    let joined = rewrite(&Vec::from_iter(&parsed));
    let joined = joined.map_err(|_| Error::grammar("the conditions on an object's keys are too intricate"))?;
    charge(&joined, budget)?;
    Ok(joined)
}

/// Whether a pattern has only what any engine knows, where `anchors` says if `^` and `$` count as that.
fn is_plain(expr: &Expr, anchors: bool) -> bool {
    match expr {
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        Expr::Assertion(Assertion::StartText | Assertion::EndText) => anchors,
        Expr::Concat(items) | Expr::Alt(items) => items.iter().all(|item| is_plain(item, anchors)),
        Expr::Group(child) | Expr::Repeat { child, .. } => is_plain(child, anchors),
        _ => false,
    }
}

fn text_of(plain: &Expr) -> String {
    let mut text = String::new();
    plain.to_str(&mut text, 0);
    text
}

fn anything() -> RegexAst {
    RegexAst::Regex("(?s:.*)".into())
}

/// A plain pattern for the strings in which each of `conditions` finds a match.
fn rewrite(conditions: &[&Expr]) -> Result<String, String> {
    let mut translator = Translator { builder: RegexBuilder::new(), boundaries: BTreeSet::from(['\0']) };
    let mut all = Vec::new();
    for condition in conditions {
        let later =
            RegexAst::Concat(vec![RegexAst::Regex("(?s:.+)".into()), translator.before(condition, anything(), false)?]);
        all.push(RegexAst::Or(vec![translator.before(condition, anything(), true)?, later]));
    }
    eliminate(translator.automaton(&RegexAst::And(all))?)
}

struct Translator {
    builder: RegexBuilder,
    /// The first characters of the ranges that no part of the pattern tells apart.
    boundaries: BTreeSet<char>,
}

/// The pattern on the way from one state to another.
type Edges = BTreeMap<(usize, usize), String>;
/// The states that elimination leaves. The automaton's own come after them.
const START: usize = 0;
const END: usize = 1;

impl Translator {
    /// The strings that start with a match of `expr` and go on as `rest`.
    fn before(&mut self, expr: &Expr, rest: RegexAst, at_start: bool) -> Result<RegexAst, String> {
        let whole = match expr {
            _ if is_plain(expr, false) => {
                let text = text_of(expr);
                self.note_boundaries(&regex_syntax::parse(&text).map_err(|cause| cause.to_string())?);
                RegexAst::Concat(vec![RegexAst::Regex(text), rest])
            }
            Expr::Assertion(Assertion::StartText) => return Ok(if at_start { rest } else { RegexAst::NoMatch }),
            Expr::Assertion(Assertion::EndText) => RegexAst::And(vec![RegexAst::EmptyString, rest]),
            Expr::Group(child) => return self.before(child, rest, at_start),
            Expr::Concat(items) => {
                let takes_text = |item: &Expr| !matches!(item, Expr::Assertion(_) | Expr::LookAround(..));
                let first_text = items.iter().position(takes_text).unwrap_or(items.len());
                let prepend = |rest, (at, item)| self.before(item, rest, at_start && at <= first_text);
                return items.iter().enumerate().rev().try_fold(rest, prepend);
            }
            Expr::Alt(options) => RegexAst::Or(
                options.iter().map(|it| self.before(it, rest.clone(), at_start)).collect::<Result<_, _>>()?,
            ),
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                RegexAst::Or(vec![self.before(child, rest.clone(), at_start)?, rest])
            }
            Expr::LookAround(body, LookAround::LookAhead) => {
                RegexAst::And(vec![self.before(body, anything(), at_start)?, rest])
            }
            Expr::LookAround(body, LookAround::LookAheadNeg) => {
                RegexAst::And(vec![RegexAst::Not(self.before(body, anything(), at_start)?.into()), rest])
            }
            _ => return Err("it looks behind, refers back, has a word boundary, or repeats a lookahead".into()),
        };
        Ok(RegexAst::ExprRef(self.builder.mk(&whole).map_err(|cause| cause.to_string())?))
    }

    fn note_boundaries(&mut self, parsed: &Hir) {
        let ranges: Vec<(char, char)> = match parsed.kind() {
            HirKind::Literal(bytes) => String::from_utf8_lossy(&bytes.0).chars().map(|it| (it, it)).collect(),
            HirKind::Class(Class::Unicode(class)) => class.iter().map(|it| (it.start(), it.end())).collect(),
            other => return other.subs().iter().for_each(|sub| self.note_boundaries(sub)),
        };
        for (first, last) in ranges {
            self.boundaries.insert(first);
            self.boundaries.extend((last..=char::MAX).nth(1));
        }
    }

    fn automaton(mut self, expression: &RegexAst) -> Result<Edges, String> {
        let expression = self.builder.mk(expression).map_err(|cause| cause.to_string())?;
        let mut automaton = self.builder.into_regex_limited(expression, MAX_FUEL).map_err(|_| TOO_INTRICATE)?;
        let lasts = self.boundaries.iter().skip(1).filter_map(|&next| ('\0'..next).next_back()).chain([char::MAX]);
        let ranges: Vec<_> = self.boundaries.iter().zip(lasts).map(|(&a, b)| ClassUnicodeRange::new(a, b)).collect();
        let mut states = vec![automaton.initial_state()];
        let mut edges = Edges::from([((START, END + 1), String::new())]);
        for from in 0.. {
            let Some(&state) = states.get(from) else { break };
            let mut classes = BTreeMap::<usize, Vec<ClassUnicodeRange>>::new();
            for range in &ranges {
                let next = automaton.transition_bytes(state, range.start().encode_utf8(&mut [0; 4]).as_bytes());
                if states.len() > MAX_STATES || automaton.cost() > MAX_FUEL {
                    return Err(TOO_INTRICATE.into());
                } else if !next.is_dead() {
                    let to = states.iter().position(|&known| known == next).unwrap_or(states.len());
                    states.extend((to == states.len()).then_some(next));
                    classes.entry(to).or_default().push(*range);
                }
            }
            for (to, ranges) in classes {
                let class = Hir::class(Class::Unicode(ClassUnicode::new(ranges)));
                edges.insert((END + 1 + from, END + 1 + to), class.to_string());
            }
            edges.extend(automaton.is_accepting(state).then(|| ((END + 1 + from, END), String::new())));
        }
        Ok(edges)
    }
}

/// Replaces the ways through each state by edges around it, starting with the states that have the fewest.
fn eliminate(mut edges: Edges) -> Result<String, String> {
    let mut states: BTreeSet<usize> = edges.keys().flat_map(|&(from, to)| [from, to]).filter(|&it| it > END).collect();
    let ways = |edges: &Edges, state: usize| {
        edges.keys().filter(|(_, to)| *to == state).count() * edges.range((state, 0)..(state + 1, 0)).count()
    };
    while let Some(&state) = states.iter().min_by_key(|&&state| ways(&edges, state)) {
        states.remove(&state);
        let repeat = edges.remove(&(state, state)).map(|it| format!("(?:{it})*")).unwrap_or_default();
        let (through, others): (Edges, Edges) = edges.into_iter().partition(|((a, b), _)| *a == state || *b == state);
        edges = others;
        let mut bytes: usize = edges.values().map(String::len).sum();
        for (&(from, _), before) in through.iter().filter(|((_, to), _)| *to == state) {
            for (&(_, to), after) in through.iter().filter(|((from, _), _)| *from == state) {
                let way = format!("{before}{repeat}{after}");
                bytes += way.len();
                if bytes > MAX_BYTES {
                    return Err(TOO_INTRICATE.into());
                }
                edges.entry((from, to)).and_modify(|other| *other = format!("(?:{other}|{way})")).or_insert(way);
            }
        }
    }
    edges.get(&(START, END)).map(|whole| format!("^{whole}$")).ok_or("nothing matches it".into())
}
