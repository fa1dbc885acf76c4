//! How a recurrent state comes to take the drafts that were right, and no others.
//!
//! Recurrent layers and histories overwrite their state, so a step leaves its [tentative](Run::tentative) tokens out of
//! that. It copies their rows of those operations' inputs to the *journal* instead. Once the sampler has judged the
//! drafts, [`crate::Program::keep`] runs only those operations again, on the rows of the right ones. That reads no
//! matrix, and a token's rows are far smaller than a snapshot of the state.

use std::collections::BTreeMap;

use crate::{Graph, History, Limits, Op, Place, Rule, Run, Value};

/// Rows that a state is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Journaled {
    /// The floats of the value with this index.
    Value(usize),
    /// The step's lines of the sliding window, in the sparse attention with this index.
    Lines(usize),
}

/// Where the journal has one kind of rows.
#[derive(Clone, Copy, Debug)]
pub struct JournalPart {
    pub source: Journaled,
    pub offset: usize,
    pub row_bytes: usize,
}

/// The layout of a journal with [`Limits::drafts`] rows.
pub struct Journal {
    rows: usize,
    parts: BTreeMap<Journaled, JournalPart>,
    pub bytes: usize,
}

/// Some of one run's tentative tokens, from the first on.
#[derive(Clone, Debug)]
pub struct JournalEntry {
    /// The first token's row in the journal, and its position.
    pub first_row: usize,
    pub start: usize,
    pub tokens: usize,
    pub state: Vec<Place>,
}

/// What the operation with this result needs again, each with the bytes of a row.
fn sources(graph: &Graph, result: Value) -> BTreeMap<Journaled, usize> {
    let floats = |value: Value| (Journaled::Value(value.0), graph.shape(value).width * size_of::<f32>());
    match &graph.ops[result.0] {
        Op::Recur(net) => {
            let step = if let Rule::Delta(rule) = net.rule { Some(rule.step) } else { None };
            net.lines.iter().map(|line| line.input).chain([net.decay]).chain(step).map(floats).collect()
        }
        _ => graph.history_sources(result).map(|(history, source)| (source, history.row_bytes)).collect(),
    }
}

impl Graph {
    /// The histories of the operation with this result, each with the rows that go into its ring.
    pub fn history_sources(&self, result: Value) -> impl Iterator<Item = (History, Journaled)> + use<> {
        let op = &self.ops[result.0];
        let has_lines = matches!(op, Op::AttendSparse(_));
        let source =
            move |it: History| if has_lines { Journaled::Lines(result.0) } else { Journaled::Value(it.input.0) };
        op.histories().into_iter().map(move |history| (history, source(history)))
    }
}

impl Journal {
    pub fn new(graph: &Graph, limits: Limits) -> Self {
        let mut journal = Self { rows: limits.drafts, parts: BTreeMap::new(), bytes: 0 };
        for (source, row_bytes) in (0..graph.ops.len()).flat_map(|result| sources(graph, Value(result))) {
            journal.parts.entry(source).or_insert_with(|| {
                let offset = journal.bytes;
                journal.bytes += (limits.drafts * row_bytes).next_multiple_of(Place::GRANULE);
                JournalPart { source, offset, row_bytes }
            });
        }
        journal
    }

    pub fn part(&self, source: Journaled) -> JournalPart {
        self.parts[&source]
    }

    /// The parts that the operation with this result fills.
    pub fn parts_of(&self, graph: &Graph, result: Value) -> impl Iterator<Item = JournalPart> {
        sources(graph, result).into_keys().map(|source| self.part(source))
    }

    /// An entry for each run of a step. There are none if the step has nothing to journal, or more than there is room for.
    pub fn entries(&self, runs: &[Run]) -> Vec<JournalEntry> {
        if self.parts.is_empty() || !(1..=self.rows).contains(&runs.iter().map(|run| run.tentative).sum()) {
            return Vec::new();
        }
        let mut rows = 0;
        let entry = |run: &Run| {
            let first_row = rows;
            rows += run.tentative;
            let start = run.start + run.tokens - run.tentative;
            JournalEntry { first_row, start, tokens: run.tentative, state: run.state.to_vec() }
        };
        runs.iter().map(entry).collect()
    }
}

impl JournalEntry {
    /// Cuts a step's entries to so many tokens each, and leaves out those with none.
    pub fn kept(entries: Vec<Self>, counts: &[usize]) -> Vec<Self> {
        assert_eq!(entries.len(), counts.len(), "the last step has journaled each of its runs");
        let cut = |(entry, &tokens): (Self, &usize)| {
            assert!(tokens <= entry.tokens);
            Self { tokens, ..entry }
        };
        entries.into_iter().zip(counts).map(cut).filter(|entry| entry.tokens > 0).collect()
    }

    /// Its tokens as a run that has only a state.
    pub fn run(&self) -> Run<'_> {
        let Self { start, tokens, ref state, .. } = *self;
        Run {
            start,
            tokens,
            outputs: 0,
            tentative: 0,
            mask: Default::default(),
            pages: &[],
            state,
            capture: None,
            draws: &[],
        }
    }
}
