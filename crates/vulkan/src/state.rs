//! The tables through which a step reaches its runs' states: the heads of delta nets, and the rings.

use outcore_ops::layout::{PAGE, SEGMENT};
use outcore_ops::{Lap, Limits, Place, Run, Spot, State};

use crate::batch::{Walk, bucket, item_room};
use crate::history::{STAGED, Tour};
use crate::kernels::Arguments;

type Entry = [u32; 4];
const ENTRY: usize = size_of::<Entry>();

/// The lengths of the tables, which follow each other in this order. All but the first two come once for each ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateTables {
    state: State,
    /// As `recur.comp` reads them. A graph without delta nets has none.
    pub runs: usize,
    /// These three are as for other layers of attention.
    items: usize,
    tokens: usize,
    pages: usize,
    /// As `empty_bay.comp` reads them.
    pub returns: usize,
}

impl StateTables {
    /// The longest that they can be.
    pub fn room(state: State, limits: Limits) -> Self {
        let (tokens, bay) = (limits.tokens, Lap::bay_rows(limits.tokens));
        let pages = limits.runs() * (SEGMENT / PAGE + state.slots().min(limits.context.div_ceil(PAGE))) + bay;
        let items = if state.rings > 0 { 2 * bucket(item_room(limits)) } else { 0 };
        Self {
            state,
            runs: limits.runs(),
            items,
            tokens,
            pages: pages.next_power_of_two().max(2),
            returns: 2 * bucket(bay),
        }
    }

    pub fn run_bytes(&self) -> usize {
        self.state.heads.min(1) * (1 + self.state.head_pages().div_ceil(2)) * ENTRY
    }

    pub fn items(&self) -> usize {
        self.runs * self.run_bytes()
    }

    /// The offsets of a ring's tokens, pages and returns.
    pub fn ring(&self, ring: usize) -> [usize; 3] {
        let tokens = self.items() + (self.items + ring * (self.tokens + self.pages / 2 + self.returns)) * ENTRY;
        [0, self.tokens, self.tokens + self.pages / 2].map(|entries| tokens + entries * ENTRY)
    }

    pub fn bytes(&self) -> usize {
        self.ring(self.state.rings)[0]
    }

    /// Fills the tables. `tour` plans the attention of layers with a window, for runs as they see them.
    pub fn write(
        state: State,
        runs: &[Run],
        tour: impl FnOnce(&[Run], &mut [Entry]) -> Tour,
        address: impl Fn(Place) -> u64,
        out: &mut [u8],
    ) -> (Self, Walk) {
        let (mut tables, mut token) = (Self { state, runs: runs.len() * state.heads.min(1), ..Self::default() }, 0);
        for (index, run) in runs[..tables.runs].iter().enumerate() {
            let (entry, pages) = out[index * tables.run_bytes()..].split_at_mut(ENTRY);
            bytemuck::cast_slice_mut::<_, Entry>(entry)[0] =
                [token, run.tokens, run.start, run.tokens - run.tentative].map(|word| word as u32);
            let pages = bytemuck::cast_slice_mut::<_, u64>(pages).iter_mut().zip(&run.state[..state.head_pages()]);
            pages.for_each(|(entry, &page)| *entry = address(page));
            token += run.tokens;
        }
        if state.rings == 0 {
            return (tables, Walk::default());
        }

        let (laps, shifted) = Lap::all(&state, runs);
        let Tour { walk, slots } = tour(&shifted, bytemuck::cast_slice_mut(&mut out[tables.items()..]));
        (tables.items, tables.tokens) = (walk.passes[0].items.end, slots.len());
        tables.pages = laps.iter().map(Lap::pages).sum::<usize>().next_power_of_two().max(2);
        tables.returns = bucket(laps.iter().flat_map(|lap| lap.returns(&state)).count());
        for ring in 0..state.rings {
            let entry = |run: &Run, spot| match spot {
                Spot::Ring(page) => address(run.state[state.index(ring, page)]),
                Spot::Bay(row) => (row as u64) << 32 | STAGED,
            };
            let with = |address: u64, z: usize, w: usize| -> Entry {
                let [low, high] = Arguments::halves(address);
                [low, high, z as u32, w as u32]
            };
            let (mut tokens, mut pages, mut returns) = (Vec::new(), Vec::new(), Vec::new());
            for (lap, run) in laps.iter().zip(&shifted) {
                for position in run.start..run.start + run.tokens {
                    tokens.push(with(entry(run, lap.spot(position / PAGE)), position, slots[tokens.len()]));
                }
                pages.extend((0..lap.pages()).map(|index| entry(run, lap.spot(index))));
                returns.extend(lap.returns(&state).map(|(row, page)| with(entry(run, Spot::Ring(page)), row, 1)));
            }
            returns.resize(tables.returns, [0; 4]);
            let parts = [bytemuck::cast_slice(&tokens), bytemuck::cast_slice(&pages), bytemuck::cast_slice(&returns)];
            for (offset, bytes) in tables.ring(ring).into_iter().zip::<[&[u8]; 3]>(parts) {
                out[offset..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        (tables, walk)
    }
}
