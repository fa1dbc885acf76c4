//! How memory gets from one layout to another, or from nothing to a first.
//!
//! A slab that both layouts have, with the same contents, stays. A block that changes memories is copied. Only what is in
//! no memory is read from the model's files.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outcore_ops::{MatrixId, Move, Path, Place, RowRun, SlabId, Tier};

use super::Layout;
use crate::arena::SlabGroup;
use crate::experts::Fate;
use crate::{ExpertCache, ExpertRead, Slab};

/// A layout that is in memory, as far as its slabs are `allocated`.
#[derive(Clone, Copy)]
pub struct Earlier<'a> {
    pub layout: &'a Layout,
    pub experts: &'a ExpertCache,
    /// Whether the prefill workspace holds weights, and goes on doing so.
    pub keeps_workspace: bool,
    pub allocated: &'a [Slab],
    /// Whether there is room to copy from a slab before it is freed.
    pub may_copy: bool,
}

/// In the order in which things must happen.
pub struct Transition {
    pub kept: Vec<Slab>,
    /// The earlier slabs that are freed once they have been copied from.
    pub sources: Vec<Slab>,
    pub to_ram: Vec<Move>,
    /// From RAM.
    pub to_vram: Vec<Move>,
    /// What is read from the model's files.
    pub reads_vectors: bool,
    pub row_reads: Vec<(MatrixId, RowRun)>,
    pub expert_reads: Vec<ExpertRead>,
    /// The cache as it then is, and how many of a class may lose their slots to better experts that have lost theirs.
    pub experts: ExpertCache,
    pub replacements: usize,
}

impl Transition {
    /// Whether weights need their new RAM before they leave their VRAM.
    pub fn copies_out_of_vram(&self) -> bool {
        self.sources.iter().any(|slab| slab.memory.tier() == Tier::Vram)
    }
}

/// Strips of a matrix, and their offset in a slab.
type Rows = (usize, Range<usize>, usize);

impl Layout {
    fn stored_runs(&self) -> impl Iterator<Item = (MatrixId, &RowRun)> {
        let matrices = self.largest().placement.matrices.iter().enumerate();
        let runs = matrices.flat_map(|(matrix, runs)| runs.iter().map(move |run| (MatrixId(matrix), run)));
        runs.filter(|(_, run)| run.path != Path::Disk)
    }

    /// The dense rows of each slab. Runs that go on from one another count as one, however steps divide them.
    fn rows_by_slab(&self) -> BTreeMap<SlabId, Vec<Rows>> {
        let mut slabs = BTreeMap::<SlabId, Vec<Rows>>::new();
        for (MatrixId(matrix), run) in self.stored_runs() {
            let rows = slabs.entry(run.place.slab).or_default();
            match rows.last_mut().filter(|(last, strips, _)| *last == matrix && strips.end == run.strips.start) {
                Some((_, strips, _)) => strips.end = run.strips.end,
                None => rows.push((matrix, run.strips.clone(), run.place.offset)),
            }
        }
        slabs
    }

    /// Whether the programs of this layout, and the weights in its prefill workspace, serve the other as they are.
    pub fn runs_like(&self, other: &Self) -> bool {
        let is_fixed = |slab: &Slab| SlabGroup::of(slab.id) != SlabGroup::ExpertBlocks;
        (&self.decode, &self.prefill, &self.refill) == (&other.decode, &other.prefill, &other.refill)
            && self.arena.slabs().filter(is_fixed).eq(other.arena.slabs().filter(is_fixed))
    }

    /// Whether this layout becomes the other by a *trade*, in which only blocks of VRAM change hands.
    pub fn can_trade_to(&self, other: &Self) -> bool {
        self.home == other.home && self.on_disk == other.on_disk
    }

    /// The experts that an earlier run has used most get the best slots. See [`ExpertCache::habits`].
    pub fn first_load(&self, habits: &[f32]) -> Transition {
        let mut experts = self.empty_expert_cache();
        experts.adopt_habits(habits);
        self.transition_with(experts, None)
    }

    pub fn transition(&self, earlier: Earlier) -> Transition {
        let mut experts = self.empty_expert_cache();
        if earlier.keeps_workspace {
            experts.reclaim_workspace();
        }
        self.transition_with(experts, Some(earlier))
    }

    fn transition_with(&self, mut experts: ExpertCache, earlier: Option<Earlier>) -> Transition {
        let rows = self.rows_by_slab();
        let earlier_rows = earlier.map(|earlier| earlier.layout.rows_by_slab()).unwrap_or_default();
        let allocated = earlier.map_or(&[][..], |earlier| earlier.allocated);
        let has_same_contents = |slab: &Slab, before: &Layout| match SlabGroup::of(slab.id) {
            SlabGroup::Steps => self.decode.placement.vectors == before.decode.placement.vectors,
            _ => rows.get(&slab.id) == earlier_rows.get(&slab.id),
        };
        let fate_of = |slab: &Slab| match (earlier, self.arena.slab(slab.id)) {
            (Some(earlier), Some(own)) if own == *slab && has_same_contents(slab, earlier.layout) => Fate::Kept,
            (Some(Earlier { may_copy: true, .. }), None) => Fate::Readable,
            _ => Fate::Lost,
        };
        let fates: BTreeMap<SlabId, Fate> = allocated.iter().map(|slab| (slab.id, fate_of(slab))).collect();
        let fate = |slab: SlabId| fates.get(&slab).copied().unwrap_or(Fate::Lost);

        let mut inherited = experts.inherit(earlier.map(|earlier| earlier.experts), |slot| fate(slot.slab));

        let mut copied = BTreeSet::new();
        for slab in self.arena.slabs() {
            let is_alike =
                |twin: &SlabId| fate(*twin) == Fate::Readable && earlier_rows.get(twin) == rows.get(&slab.id);
            let Some(twin) = twin_of(slab.id).filter(is_alike) else { continue };
            let moves = if slab.memory.tier() == Tier::Vram { &mut inherited.to_vram } else { &mut inherited.to_ram };
            let [from, to] = [twin, slab.id].map(|slab| Place { slab, offset: 0 });
            moves.push(Move { from, to, bytes: slab.bytes });
            copied.insert(slab.id);
        }

        let read_from: BTreeSet<SlabId> =
            inherited.to_ram.iter().chain(&inherited.to_vram).map(|it| it.from.slab).collect();
        let with_fate = |wanted: Fate| allocated.iter().copied().filter(move |slab| fate(slab.id) == wanted);
        let is_missing = |place: Place| fate(place.slab) != Fate::Kept && !copied.contains(&place.slab);
        let row_reads = self.stored_runs().filter(|(_, run)| is_missing(run.place));
        Transition {
            kept: with_fate(Fate::Kept).collect(),
            sources: with_fate(Fate::Readable).filter(|slab| read_from.contains(&slab.id)).collect(),
            to_ram: inherited.to_ram,
            to_vram: inherited.to_vram,
            reads_vectors: self.decode.placement.vectors.iter().any(|&place| is_missing(place)),
            row_reads: row_reads.map(|(matrix, run)| (matrix, run.clone())).collect(),
            expert_reads: inherited.reads,
            experts,
            replacements: inherited.evicted,
        }
    }
}

/// The slab that holds a block of dense rows in the other memory.
fn twin_of(slab: SlabId) -> Option<SlabId> {
    let group = match SlabGroup::of(slab) {
        SlabGroup::RowBlocks => SlabGroup::CededRowBlocks,
        SlabGroup::CededRowBlocks => SlabGroup::RowBlocks,
        _ => return None,
    };
    Some(group.slab(slab.owner, SlabGroup::index(slab)))
}
