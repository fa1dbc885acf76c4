//! One of the target's sequences as a draft model has it, and the runs that take it on.

use std::ops::Range;

use outcore_models::DraftBlock;
use outcore_ops::layout::PAGE;
use outcore_ops::{Draw, Mask};

use super::drafter::{Chain, Unseen};
use super::gaps::{Gap, Gaps};
use super::state_input::{HiddenState, KeptStates, KnownStates, StateInput};
use crate::error::Error;
use crate::runner::SequenceInput;
use crate::runtime::IoPool;
use crate::sequence::{Origin, Sequence};

/// The rows of input that one thread makes at a time.
const ROWS_A_TASK: usize = 32;

/// What a draft model takes of the target's states.
pub(super) struct StateReader {
    pub input: StateInput,
    /// The floats of one position's states.
    pub width: usize,
    pub pattern: Pattern,
    /// What makes a prompt's rows, on up to so many threads.
    pub io_pool: IoPool,
    pub threads: usize,
}

pub(super) enum Pattern {
    /// It drafts a token at a time, and each token goes in with the state at the one before. The first has none, so it goes
    /// in with zeros or is left out.
    Chain { takes_first_token: bool },
    /// It drafts a block at once, and an earlier position has only its state.
    Block(Box<DraftBlock>),
}

impl StateReader {
    /// How far an entry's position is after that of its state.
    fn lag(&self) -> usize {
        usize::from(matches!(self.pattern, Pattern::Chain { .. }))
    }

    /// The first position whose entry can be computed, when the states are known from the position `first` on.
    pub fn first_entry(&self, first: usize) -> usize {
        match self.pattern {
            Pattern::Chain { takes_first_token: true } if first == 0 => 0,
            _ => first + self.lag(),
        }
    }
}

pub(super) struct DraftSequence {
    /// Its positions are the entries that `gaps` leaves. Its ids only name pages.
    pub sequence: Sequence,
    pub gaps: Gaps,
    /// The target's tokens, as far as it has followed them.
    pub target_ids: Vec<u32>,
    pub states: KeptStates,
    /// What the draft model has exported in each step of the present chain.
    pub own_states: Vec<Vec<f32>>,
}

/// One sequence's part of a draft model's step.
pub(super) struct DraftRun {
    /// The entry of the first token.
    start: usize,
    pub ids: Vec<u32>,
    /// The graph's input, if that does not follow from the ids.
    rows: Option<Vec<f32>>,
    /// How many of the last tokens the sequence does not keep.
    tentative: usize,
    pub outputs: usize,
    /// The position of the token that the first output guesses.
    pub guessed: usize,
    /// The tokens that see each other.
    span: Option<Range<usize>>,
    /// See [`outcore_ops::Run::draws`]. Each adds an output after the first.
    pub draws: Vec<Draw>,
}

impl DraftRun {
    fn new(start: usize, ids: Vec<u32>, rows: Option<Vec<f32>>) -> Self {
        Self { start, ids, rows, tentative: 0, outputs: 0, guessed: 0, span: None, draws: Vec::new() }
    }

    /// The entries that the sequence has after the run, if that adds any.
    pub fn kept_end(&self) -> Option<usize> {
        (self.tentative < self.ids.len()).then(|| self.start + self.ids.len() - self.tentative)
    }

    pub fn input<'a>(&'a self, own: &'a mut DraftSequence) -> SequenceInput<'a> {
        let earlier = own.target_ids.get(..self.start).filter(|_| self.rows.is_none()).unwrap_or_default();
        SequenceInput {
            tentative: self.tentative,
            embeddings: self.rows.as_deref(),
            draws: &self.draws,
            mask: Mask::Spans(self.span.as_slice()),
            ..SequenceInput::new(earlier, &self.ids, self.start, self.outputs, &mut own.sequence.pages, None)
        }
    }
}

impl DraftSequence {
    pub fn new(origin: Origin, reader: Option<&StateReader>) -> Self {
        Self {
            sequence: Sequence::new(origin),
            gaps: Gaps::default(),
            target_ids: Vec::new(),
            states: KeptStates::new(reader.map_or(1, |reader| reader.width)),
            own_states: Vec::new(),
        }
    }

    /// The target's position that it is to compute next.
    pub fn next_position(&self) -> usize {
        self.gaps.position_of(self.sequence.computed)
    }

    /// Takes on the target's tokens that come after those that it has.
    pub fn follow(&mut self, ids: &[u32]) {
        self.sequence.ids.extend(self.gaps.marked_ids(ids, self.target_ids.len()));
        self.sequence.add_keys();
        self.target_ids.extend(&ids[self.target_ids.len()..]);
    }

    /// Starts again as `sequence`, which has the entries of these tokens.
    pub fn restart(&mut self, sequence: Sequence, ids: &[u32]) {
        self.sequence = sequence;
        self.target_ids = ids.to_vec();
        self.states.clear();
    }

    /// Adds a gap after the entries that it has computed. `ids` are the target's.
    pub fn leave_out(&mut self, gap: Gap, ids: &[u32]) {
        let computed = self.sequence.computed;
        self.target_ids.truncate(self.gaps.end_of(computed));
        self.gaps.replace_from(gap);
        self.sequence.ids.truncate(computed);
        self.sequence.keys.truncate(computed / PAGE);
        self.sequence.checkpoints.wanted.retain(|&position| position <= computed);
        self.sequence.checkpoints.none_before = 0;
        self.follow(ids);
    }

    /// The run that computes its entries up to `end`, with no output.
    pub fn run_to(&self, end: usize, reader: Option<&StateReader>, known: KnownStates) -> Result<DraftRun, Error> {
        let start = self.sequence.computed;
        let positions = (start..end).map(|entry| self.gaps.position_of(entry));
        let ids: Vec<u32> = positions.clone().map(|position| self.target_ids[position]).collect();
        let Some(reader) = reader else { return Ok(DraftRun::new(start, ids, None)) };
        let width = reader.input.row_width();
        let mut rows = vec![0.0; ids.len() * width];
        let tokens: Vec<(usize, u32)> = positions.zip(ids.iter().copied()).collect();
        let tasks = tokens.chunks(ROWS_A_TASK).zip(rows.chunks_mut(ROWS_A_TASK * width));
        let make_rows = |(tokens, rows): (&[(usize, u32)], &mut [f32])| {
            let mut row = Vec::with_capacity(width);
            for (&(position, id), out) in tokens.iter().zip(rows.chunks_mut(width)) {
                let state = position.checked_sub(reader.lag()).map(|position| known.at(position));
                let id = Some(id).filter(|_| matches!(reader.pattern, Pattern::Chain { .. }));
                row.clear();
                reader.input.push_row(id, state.map_or(HiddenState::None, HiddenState::OfTarget), &mut row)?;
                out.copy_from_slice(&row);
            }
            Ok::<_, Error>(())
        };
        reader.io_pool.share(reader.threads.min(tasks.len()), tasks, make_rows, &mut || Ok(()))?;
        Ok(DraftRun::new(start, ids, Some(rows)))
    }

    /// The next run of a model that takes only tokens.
    pub fn token_run(&self, chain: &Chain) -> DraftRun {
        let Unseen { start, ids } = chain.unseen(self.sequence.computed, self.sequence.origin.state.is_recurrent());
        let tentative = if chain.guesses.is_empty() { 0 } else { ids.len() };
        DraftRun { tentative, outputs: 1, guessed: chain.length(), ..DraftRun::new(start, ids, None) }
    }

    /// The next run of a [`Pattern::Chain`]. The first takes all of the target's states. Each later one takes one more token,
    /// which is a guess or one that the target has yet to compute.
    pub fn chain_run(&self, chain: &Chain, reader: &StateReader) -> Result<DraftRun, Error> {
        let known = self.states.known();
        let first_own = known.positions().end + 1;
        let start = self.gaps.entries_before(first_own);
        let steps = self.own_states.len();
        let guessed = first_own + steps;
        if steps == 0 {
            return Ok(DraftRun { outputs: 1, guessed, ..self.run_to(start, Some(reader), known)? });
        }
        // A recurrent state has kept none of the earlier ones.
        let kept = if self.sequence.origin.state.is_recurrent() { 0 } else { steps - 1 };
        let ids: Vec<u32> = (first_own + kept..guessed).map(|position| chain.token(position)).collect();
        let mut rows = Vec::new();
        for (&id, state) in ids.iter().zip(&self.own_states[kept..]) {
            reader.input.push_row(Some(id), HiddenState::Own(state), &mut rows)?;
        }
        Ok(DraftRun { tentative: ids.len(), outputs: 1, guessed, ..DraftRun::new(start + kept, ids, Some(rows)) })
    }

    /// The run of a [`Pattern::Block`] of `size` tokens. It starts with the tokens that the target has yet to compute.
    pub fn block_run(&self, chain: &Chain, reader: &StateReader, mask: u32, size: usize) -> Result<DraftRun, Error> {
        let known = self.states.known();
        let first = known.positions().end;
        let mut run = self.run_to(self.gaps.entries_before(first), Some(reader), known)?;
        let span = run.ids.len()..run.ids.len() + size;
        let rows = run.rows.get_or_insert_default();
        rows.reserve_exact(size * reader.input.row_width());
        for position in first..first + size {
            let id = if position < chain.length() { chain.token(position) } else { mask };
            reader.input.push_row(Some(id), HiddenState::None, rows)?;
            run.ids.push(id);
        }
        Ok(DraftRun { tentative: size, outputs: size, guessed: first, span: Some(span), ..run })
    }
}
