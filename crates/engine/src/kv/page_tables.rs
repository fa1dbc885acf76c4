//! The pages that one sequence holds.

use outcore_memory::{PageId, PagePool, PageTable, PoolFull};
use outcore_ops::State;
use outcore_ops::layout::PAGE;

#[derive(Default)]
pub(crate) struct PageTables {
    /// A page for each 16 positions.
    pub kv: PageTable,
    /// See [`State`]. This table and `kv` may go on past what has been computed.
    pub state: PageTable,
    /// The state of the prefix that it started from, to which it can always go back.
    pub anchor: PageTable,
}

/// Room for a copy of a sequence's state, which a step is to make as it passes a position.
pub(crate) struct PlannedCapture {
    pub position: usize,
    pub table: PageTable,
}

/// What [`PageTables`] are to start with.
#[derive(Clone, Default)]
pub(crate) struct PageLists {
    pub kv: Vec<PageId>,
    pub state: Vec<PageId>,
    pub anchor: Vec<PageId>,
}

impl PageTables {
    /// Empties the tables, and reserves room for so many positions.
    pub fn restart(&mut self, pool: &mut PagePool, state: State, positions: usize) -> Result<(), PoolFull> {
        let room = |pages| PageTable::wanted(Vec::new(), 0, pages);
        self.assign(
            Self { kv: room(positions.div_ceil(PAGE)), state: room(state.pages(positions)), anchor: room(0) },
            pool,
        )
    }

    /// Asks the pool for all three `wanted` tables at once. A refusal changes nothing.
    pub fn assign(&mut self, wanted: Self, pool: &mut PagePool) -> Result<(), PoolFull> {
        pool.assign_all([(&mut self.kv, wanted.kv), (&mut self.state, wanted.state), (&mut self.anchor, wanted.anchor)])
    }

    pub fn release(&mut self, pool: &mut PagePool) {
        self.restart(pool, State::default(), 0).expect("they ask for nothing");
    }
}
