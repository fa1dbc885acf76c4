//! Which kernel takes attention's work items in a step, and how many query rows an item has.

use outcore_ops::layout::SEGMENT;
use outcore_ops::{Graph, Run};

use crate::Features;
use crate::description::{Hardware, Units};

/// History is split while a batch would otherwise have fewer items than this for each KV head.
const ENOUGH_ITEMS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    #[default]
    Threads,
    Units(Units),
    /// With heads of 128, it is about twice as fast when its many rows are full. It cannot split history.
    Tiles {
        units: Units,
        step: usize,
        /// The subgroups that share each row.
        team: usize,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ItemKernel {
    pub method: Method,
    pub rows: usize,
}

impl ItemKernel {
    /// The tokens in an item, for layers with so many query heads to a KV head.
    pub fn tokens(self, sharers: usize) -> usize {
        (self.rows / sharers).max(1)
    }

    pub fn items(self, run: &Run, sharers: usize) -> usize {
        run.tokens.div_ceil(self.tokens(sharers))
    }

    /// How often a segment is read.
    pub fn reads(self, runs: &[Run], sharers: usize) -> usize {
        runs.iter().map(|run| self.items(run, sharers) * run.segments()).sum()
    }
}

/// Those that the layers with a window can take, or the rest. Each kind shares its items, so its largest head counts.
pub struct ItemKernels {
    /// By ascending rows.
    small: Vec<ItemKernel>,
    tiles: Option<ItemKernel>,
}

impl ItemKernels {
    pub fn new(hardware: Hardware, features: Features, graph: &Graph, windowed: bool) -> Self {
        let layers = graph.attentions().filter(|layer| layer.ring.is_some() == windowed);
        let head_size = layers.map(|layer| layer.heads.size).fold(0, usize::max);
        let fits = |rows: &usize| fits_on_units(hardware, head_size, *rows);
        let with = |method| move |rows| ItemKernel { method, rows };
        match hardware.units.filter(|_| features.float_matrices && fits(&16)) {
            Some(units) => Self {
                small: [16, 32].into_iter().filter(fits).map(with(Method::Units(units))).collect(),
                tiles: tiles(hardware, units, head_size),
            },
            None => {
                // Its queries take at most 16 KiB.
                let sizes = [1, 2, 4, 8, 16].into_iter().filter(|rows| rows * head_size <= 4096);
                Self { small: sizes.map(with(Method::Threads)).collect(), tiles: None }
            }
        }
    }

    /// For segments that up to `readers` tokens read together, of several runs if any are `shared`. Returns whether it
    /// pays to split history too.
    pub fn choose(&self, runs: &[Run], sharers: usize, readers: usize, shared: bool) -> (ItemKernel, bool) {
        let wanted = readers * sharers;
        let small = self.small.iter().find(|kernel| kernel.rows >= wanted).or(self.small.last());
        let mut small = *small.expect("a kernel has a size");
        if small.method == Method::Threads {
            small.rows = small.rows.min(small.tokens(sharers) * sharers);
        }
        let are_few = runs.iter().map(|run| small.items(run, sharers)).sum::<usize>() < ENOUGH_ITEMS;
        // A step with no history has little to split, and the self-check's is one.
        let is_fresh = runs.iter().all(|run| run.start == 0);
        let pays =
            |it: &ItemKernel| is_fresh || !are_few && 7 * it.reads(runs, sharers) <= 4 * small.reads(runs, sharers);
        match self.tiles.filter(|tiles| !shared && wanted >= tiles.rows && pays(tiles)) {
            Some(tiles) => (tiles, false),
            None => (small, are_few || shared),
        }
    }
}

/// As attention_units.comp declares it: queries, scores and weights for each row, and the subgroups' stages.
fn fits_on_units(hardware: Hardware, head_size: usize, rows: usize) -> bool {
    let weights = if head_size > 128 { 0 } else { 272 };
    rows * ((2 * head_size + 16) + 528 + weights + 12) + 10240 + 64 <= hardware.shared_bytes
}

/// That of attention_tiles.comp, if heads of this size fit its registers and its shared memory.
fn tiles(hardware: Hardware, units: Units, head_size: usize) -> Option<ItemKernel> {
    let team = head_size.div_ceil(128).max(1);
    let (largest_team, rows) = (if hardware.has_many_registers { 2 } else { 1 }, 8 / team * units.m);
    let fits = |step: &usize| 2 * SEGMENT * (2 * step + 1) * 16 + rows * (80 * team + 12) + 64 <= hardware.shared_bytes;
    let method = Method::Tiles { units, step: [4, 2].into_iter().find(fits)?, team };
    (team <= largest_team && (units.m..=4 * units.m).contains(&units.lanes)).then_some(ItemKernel { method, rows })
}
