//! Where a graph's weights and working memory are, and who reads them there.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use crate::{Graph, Limits, MatrixId, SlabId};

/// Where an extent starts. A back end turns this into an address, and its kernels never learn the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub slab: SlabId,
    pub offset: usize,
}

impl Place {
    /// Every extent starts at a multiple of this.
    pub const GRANULE: usize = 256;

    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// A page's index in the file that KV spills to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SpillSlot(pub u32);

/// Where a page of KV is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Page {
    Memory(Place),
    /// In RAM that the back end's kernels cannot address. They get this kind of page and the next through
    /// [`crate::Host::read_kv`], and no step writes to either.
    Pageable(Place),
    Disk(SpillSlot),
}

impl Page {
    /// Where kernels can address the page.
    pub fn place(self) -> Option<Place> {
        if let Self::Memory(place) = self { Some(place) } else { None }
    }

    /// Where the host can.
    pub fn place_in_any_memory(self) -> Option<Place> {
        if let Self::Memory(place) | Self::Pageable(place) = self { Some(place) } else { None }
    }
}

/// A copy from one extent to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: Place,
    pub to: Place,
    pub bytes: usize,
}

/// How some rows of a dense matrix meet their input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The back end's kernels read the rows.
    Direct,
    /// The rows are in RAM, and [`crate::Host::compute_rows`] takes them in steps of up to [`crate::Limits::cpu_tokens`]
    /// tokens.
    Cpu,
    /// The rows are on disk, and in their place only after [`crate::Host::read_rows`].
    Disk,
    /// The rows are here in pageable RAM, and the back end copies them to their place just before it reads them. Only
    /// [`Placement::for_step`] gives this path.
    Staged(Place),
}

/// Consecutive strips of a matrix, in one extent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowRun {
    pub strips: Range<usize>,
    pub place: Place,
    pub path: Path,
}

impl RowRun {
    pub fn is_staged(&self) -> bool {
        matches!(self.path, Path::Staged(_))
    }

    /// The strips before `cut`, which kernels are to read, and the rest on its own path; as far as there are any.
    pub fn split(&self, cut: usize, strip_bytes: usize) -> impl Iterator<Item = Self> + use<> {
        let Self { ref strips, place, path } = *self;
        let rest = Self { strips: cut..strips.end, place: place.after((cut - strips.start) * strip_bytes), path };
        [Self { strips: strips.start..cut, place, path: Path::Direct }, rest]
            .into_iter()
            .filter(|it| !it.strips.is_empty())
    }
}

/// What a step does with a chosen expert that is not in VRAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misses {
    /// There are none: experts never move, and the host is not told the routing.
    None,
    /// Kernels read the expert where it is.
    InPlace,
    /// The expert takes one of its layer's victims' slots, if it has the higher score. Otherwise kernels read it where it
    /// is.
    Fetch,
    /// As `Fetch`. But in a step that has [`crate::ExpertTable::cpu_costs`], [`crate::Host::compute_experts`] takes each
    /// layer's least used misses meanwhile, as far as it ends before PCIe would. It takes the misses in pageable RAM in
    /// every step.
    Split,
    /// [`crate::Host::compute_experts`] takes it, in steps of up to [`crate::Limits::cpu_tokens`] tokens.
    Cpu,
}

impl Misses {
    pub fn fetches(self) -> bool {
        matches!(self, Self::Fetch | Self::Split)
    }

    pub fn uses_cpu(self) -> bool {
        matches!(self, Self::Split | Self::Cpu)
    }
}

/// The weights of one matmul group, or of one layer's experts, that a step copies into VRAM while kernels work on the
/// load before. Loads take two staging buffers by turns. Kernels read in place what a buffer has no room for.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightLoad {
    /// The first matrix of its matmul group or layer.
    pub matrix: MatrixId,
    /// The layer, if these are experts. Their moves are made for each step.
    pub layer: Option<usize>,
    pub moves: Vec<Move>,
    /// Whether its sources are filled only when the step gets there.
    pub from_disk: bool,
    pub staging: Place,
    pub staging_bytes: usize,
}

/// Where the first of some equal pieces of weights have been given room.
pub struct StagedPieces {
    pub place: Place,
    pub count: usize,
}

impl WeightLoad {
    /// Finds room in the staging buffer for up to `count` pieces of `size` bytes, which start at `from`.
    pub fn add(&mut self, from: Place, count: usize, size: usize) -> Option<StagedPieces> {
        let used = self.moves.last().map_or(0, |last| last.to.offset + last.bytes - self.staging.offset);
        let used = used.next_multiple_of(Place::GRANULE);
        let place = self.staging.after(used);
        let count = count.min((self.staging_bytes - used) / size);
        self.moves.extend((count > 0).then_some(Move { from, to: place, bytes: count * size }));
        (count > 0).then_some(StagedPieces { place, count })
    }
}

/// The weights that a GPU cannot address. Its kernels get them through a load's staging buffer in VRAM, or else through
/// these buffers in pinned RAM.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PageableWeights {
    pub slabs: BTreeSet<SlabId>,
    /// One buffer holds any strip. Together they hold the experts of a layer that neither the CPU nor a load takes.
    pub pinned_staging: Vec<Place>,
    pub bytes_each: usize,
}

impl PageableWeights {
    pub fn holds(&self, place: Place) -> bool {
        self.slabs.contains(&place.slab)
    }

    /// The places in the pinned buffers for experts of one size.
    pub fn expert_slots(&self, bytes: usize) -> impl Iterator<Item = Place> {
        let slots = 0..self.bytes_each / bytes;
        self.pinned_staging.iter().flat_map(move |buffer| slots.clone().map(move |slot| buffer.after(slot * bytes)))
    }

    /// Cuts a run into pieces that take the first pinned buffer in turn.
    fn stage(&self, run: RowRun, strip_bytes: usize) -> impl Iterator<Item = RowRun> {
        let at_once = self.bytes_each / strip_bytes;
        run.strips.clone().step_by(at_once).map(move |first| RowRun {
            strips: first..run.strips.end.min(first + at_once),
            place: self.pinned_staging[0],
            path: Path::Staged(run.place.after((first - run.strips.start) * strip_bytes)),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// For each matrix, runs that cover it in order. A routed matrix has none: see [`crate::ExpertTable`].
    pub matrices: Vec<Vec<RowRun>>,
    pub vectors: Vec<Place>,
    /// [`crate::Needs::scratch`] bytes in the back end's fastest tier.
    pub scratch: Place,
    /// [`crate::Needs::exchange`] bytes in RAM.
    pub exchange: Place,
    pub misses: Misses,
    /// Whether experts may be on disk, so that each layer waits for [`crate::Host::load_routed_experts`].
    pub experts_on_disk: bool,
    /// In steps of up to so many tokens, a layer's load waits for its routing, and takes only the chosen experts.
    pub route_first_tokens: usize,
    /// The weights that are copied to VRAM just before their use, in order.
    pub loads: Vec<WeightLoad>,
    /// Whether runs read the pages that they share together.
    pub shares_reads: bool,
    /// By a step's tokens: the share of each run on [`Path::Cpu`] that the CPU keeps. Past the end it keeps all.
    pub cpu_keeps: Vec<f64>,
    pub pageable: PageableWeights,
}

impl Placement {
    /// A placement in which nothing moves.
    pub fn fixed(matrices: Vec<Vec<RowRun>>, vectors: Vec<Place>, scratch: Place, exchange: Place) -> Self {
        Self {
            matrices,
            vectors,
            scratch,
            exchange,
            misses: Misses::None,
            experts_on_disk: false,
            route_first_tokens: 0,
            loads: Vec::new(),
            shares_reads: true,
            cpu_keeps: Vec::new(),
            pageable: PageableWeights::default(),
        }
    }

    /// Whether each layer of a step waits for the host to hear its routing, and to give the chosen experts addresses.
    pub fn routes_first(&self, tokens: usize) -> bool {
        self.experts_on_disk || tokens <= self.route_first_tokens
    }

    /// The slabs that it names, some of them more than once.
    pub fn slabs(&self) -> impl Iterator<Item = SlabId> {
        let rows = self.matrices.iter().flatten().map(|run| run.place);
        let staging = self.loads.iter().map(|load| load.staging).chain(self.pageable.pinned_staging.iter().copied());
        let places = rows.chain(staging).chain(self.vectors.iter().copied()).chain([self.scratch, self.exchange]);
        places.map(|place| place.slab)
    }

    /// This placement for a step of so many tokens. The rows that the CPU does not keep are left to the back end, and are
    /// staged if it cannot address them.
    pub fn for_step(&self, graph: &Graph, limits: Limits, tokens: usize) -> Cow<'_, Self> {
        let kept = self.cpu_keeps.get(tokens).copied().unwrap_or(1.0);
        let is_for_cpu = |run: &RowRun| run.path == Path::Cpu && tokens <= limits.cpu_tokens;
        let is_staged = |run: &RowRun| self.pageable.holds(run.place) && !is_for_cpu(run);
        if !self.matrices.iter().flatten().any(|run| is_staged(run) || run.path == Path::Cpu && kept < 1.0) {
            return Cow::Borrowed(self);
        }
        let mut placement = self.clone();
        for (runs, matrix) in placement.matrices.iter_mut().zip(&graph.matrices) {
            for run in std::mem::take(runs) {
                if is_staged(&run) {
                    runs.extend(self.pageable.stage(run, matrix.strip_bytes()));
                } else if run.path == Path::Cpu && !self.pageable.holds(run.place) {
                    let kept_strips = (run.strips.len() as f64 * kept) as usize;
                    runs.extend(run.split(run.strips.end - kept_strips, matrix.strip_bytes()));
                } else {
                    runs.push(run);
                }
            }
        }
        Cow::Owned(placement)
    }
}
