//! The pages that one sequence holds.

use outcore_memory::{PageId, PagePool, PageTable, PoolFull};
use outcore_ops::State;
use outcore_ops::layout::PAGE;

#[derive(Default)]
pub(crate) struct Tables {
    pub history: PageTable,
    /// See [`State`]. Either table may go on past what has been computed.
    pub state: PageTable,
    /// The state of the prefix that it started from, to which it can always go back.
    pub anchor: PageTable,
}

/// What [`Tables`] are to start with.
#[derive(Clone, Default)]
pub(crate) struct Pages {
    pub history: Vec<PageId>,
    pub state: Vec<PageId>,
    pub anchor: Vec<PageId>,
}

impl Tables {
    /// Empties them, and reserves room for so many positions.
    pub fn restart(&mut self, pool: &mut PagePool, state: State, positions: usize) -> Result<(), PoolFull> {
        let room = |pages| PageTable::wanted(Vec::new(), 0, pages);
        let Self { history, state: own, anchor } = self;
        pool.assign_all([
            (history, room(positions.div_ceil(PAGE))),
            (own, room(state.pages(positions))),
            (anchor, room(0)),
        ])
    }

    pub fn release(&mut self, pool: &mut PagePool) {
        self.restart(pool, State::default(), 0).expect("they ask for nothing");
    }
}
