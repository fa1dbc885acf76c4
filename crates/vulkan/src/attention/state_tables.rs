//! The tables through which a step reaches its runs' states: the heads of delta nets, histories, and the rings.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{JournalEntry, Limits, Place, RingPlace, RingStep, Run, State, WriteBack};

use super::plan::{AttentionShape, STAGED, SlidingPlan};
use crate::compile::batch::{bucket, item_room};
use crate::dispatch::Arguments;

type Entry = [u32; 4];
const ENTRY: usize = size_of::<Entry>();

/// The lengths of the tables, which follow each other in this order. All but the first two come once for each ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateTables {
    state: State,
    /// The runs, as `recur.comp` reads them. A graph with no recurrent state has none.
    pub runs: usize,
    /// Whether their tentative tokens go into the journal.
    pub journals: bool,
    /// The work items, tokens and pages are as for full layers of attention.
    items: usize,
    tokens: usize,
    pages: usize,
    /// The staged pages that enter a ring, as `write_back_ring.comp` reads them.
    pub write_backs: usize,
}

/// The offsets of one ring's tables.
pub struct RingTables {
    pub tokens: usize,
    pub pages: usize,
    pub write_backs: usize,
}

impl StateTables {
    /// The longest that the tables can be.
    pub fn room(state: State, limits: Limits) -> Self {
        let tokens = limits.tokens;
        let staging = RingStep::staging_rows(limits.tokens);
        let pages = limits.runs() * (SEGMENT / PAGE + state.slots().min(limits.context.div_ceil(PAGE))) + staging;
        let items = if state.rings > 0 { 2 * bucket(item_room(limits)) } else { 0 };
        Self {
            state,
            runs: limits.runs(),
            journals: false,
            items,
            tokens,
            pages: pages.next_power_of_two().max(2),
            write_backs: 2 * bucket(staging),
        }
    }

    /// The tables of some step of so many runs, as far as kernels are chosen by them.
    pub fn of_runs(state: State, runs: usize, journals: bool) -> Self {
        Self { state, runs: runs * usize::from(state.is_recurrent()), journals, write_backs: 1, ..Self::default() }
    }

    pub fn run_bytes(&self) -> usize {
        usize::from(self.state.is_recurrent()) * (2 + self.state.recurrent_pages()) * ENTRY
    }

    pub fn items(&self) -> usize {
        self.runs * self.run_bytes()
    }

    pub fn ring(&self, ring: usize) -> RingTables {
        let tokens = self.items() + (self.items + ring * (self.tokens + self.pages / 2 + self.write_backs)) * ENTRY;
        let pages = tokens + self.tokens * ENTRY;
        RingTables { tokens, pages, write_backs: pages + self.pages / 2 * ENTRY }
    }

    pub fn bytes(&self) -> usize {
        self.ring(self.state.rings).tokens
    }

    fn row<'a>(&self, run: usize, out: &'a mut [u8]) -> &'a mut [Entry] {
        bytemuck::cast_slice_mut(&mut out[run * self.run_bytes()..][..self.run_bytes()])
    }

    /// Fills the table of runs with tokens that are rows of the journal.
    pub fn write_kept(state: State, entries: &[JournalEntry], address: impl Fn(Place) -> u64, out: &mut [u8]) -> Self {
        let tables = Self::of_runs(state, entries.len(), false);
        for (index, entry) in entries.iter().enumerate() {
            write_run(&entry.run(), entry.first_row, 0, &address, tables.row(index, out));
        }
        tables
    }

    /// Fills the tables. `plan_sliding` plans the attention of layers with a sliding window, for runs as they see them.
    pub fn write(
        state: State,
        runs: &[Run],
        journaled: &[JournalEntry],
        plan_sliding: impl FnOnce(&[Run], &mut [Entry]) -> SlidingPlan,
        address: impl Fn(Place) -> u64,
        out: &mut [u8],
    ) -> (Self, AttentionShape) {
        let mut tables = Self { write_backs: 0, ..Self::of_runs(state, runs.len(), !journaled.is_empty()) };
        let mut token = 0;
        for (index, run) in runs[..tables.runs].iter().enumerate() {
            let journal_row = journaled.get(index).map_or(0, |entry| entry.first_row);
            write_run(run, token, journal_row, &address, tables.row(index, out));
            token += run.tokens;
        }
        if state.rings == 0 {
            return (tables, AttentionShape::default());
        }

        let (ring_steps, shifted) = RingStep::all(&state, runs);
        let SlidingPlan { shape, slots } = plan_sliding(&shifted, bytemuck::cast_slice_mut(&mut out[tables.items()..]));
        (tables.items, tables.tokens) = (shape.chunks[0].items.end, slots.len());
        tables.pages = ring_steps.iter().map(RingStep::pages).sum::<usize>().next_power_of_two().max(2);
        tables.write_backs = bucket(ring_steps.iter().flat_map(|ring_step| ring_step.write_backs(&state)).count());
        for ring in 0..state.rings {
            let entry = |run: &Run, place| match place {
                RingPlace::Ring(page) => address(run.state[state.index(ring, page)]),
                RingPlace::Staging(row) => (row as u64) << 32 | STAGED,
            };
            let with = |address: u64, z: usize, w: usize| -> Entry {
                let [low, high] = Arguments::halves(address);
                [low, high, z as u32, w as u32]
            };
            let mut tokens = Vec::new();
            let mut pages = Vec::new();
            let mut write_backs = Vec::new();
            for (ring_step, run) in ring_steps.iter().zip(&shifted) {
                for position in run.start..run.start + run.tokens {
                    tokens.push(with(entry(run, ring_step.locate(position / PAGE)), position, slots[tokens.len()]));
                }
                pages.extend((0..ring_step.pages()).map(|index| entry(run, ring_step.locate(index))));
                write_backs.extend(
                    ring_step
                        .write_backs(&state)
                        .map(|WriteBack { row, page }| with(entry(run, RingPlace::Ring(page)), row, 1)),
                );
            }
            write_backs.resize(tables.write_backs, [0; 4]);
            let offsets = tables.ring(ring);
            let mut put = |offset: usize, bytes: &[u8]| out[offset..][..bytes.len()].copy_from_slice(bytes);
            put(offsets.tokens, bytemuck::cast_slice(&tokens));
            put(offsets.pages, bytemuck::cast_slice(&pages));
            put(offsets.write_backs, bytemuck::cast_slice(&write_backs));
        }
        (tables, shape)
    }
}

fn write_run(run: &Run, first_token: usize, journal_row: usize, address: impl Fn(Place) -> u64, row: &mut [Entry]) {
    row[0] = [first_token, run.tokens, run.start, run.tokens - run.tentative].map(|word| word as u32);
    row[1] = [run.capture.map_or(0, |capture| capture.tokens), journal_row, 0, 0].map(|word| word as u32);
    for (page, entry) in row[2..].iter_mut().enumerate() {
        let copy = run.capture.map_or(0, |capture| address(capture.state[page]));
        *entry = bytemuck::cast([address(run.state[page]), copy]);
    }
}
