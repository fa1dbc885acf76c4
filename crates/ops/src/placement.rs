//! Where a graph's weights and working memory are, and who reads them there.

use std::borrow::Cow;
use std::ops::Range;

use crate::Graph;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Tier {
    Vram,
    /// Pinned and readable by kernels, when the back end is a GPU.
    Ram,
}

impl Tier {
    /// As flags and JSON have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vram => "vram",
            Self::Ram => "ram",
        }
    }
}

/// One allocation of a back end. The caller chooses the ids, and keeps them small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlabId(pub u32);

/// Where an extent starts. A back end turns this into an address, and its kernels never learn the tier.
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

/// A page's index in the file that history spills to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SpillSlot(pub u32);

/// Where a page of history is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Page {
    Memory(Place),
    /// It is read through [`crate::Host::supply_history`], and no step writes to it.
    Disk(SpillSlot),
}

impl Page {
    pub fn place(self) -> Option<Place> {
        if let Self::Memory(place) = self { Some(place) } else { None }
    }

    pub fn slot(self) -> Option<SpillSlot> {
        if let Self::Disk(slot) = self { Some(slot) } else { None }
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
    /// The back end's kernels read them.
    Direct,
    /// They are in RAM, and [`crate::Host::compute`] takes them in steps of up to [`crate::Limits::helped`] tokens.
    Cpu,
    /// They are on disk, and in their place only after [`crate::Host::supply`].
    Supplied,
}

/// Consecutive strips of a matrix, in one extent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowRun {
    pub strips: Range<usize>,
    pub place: Place,
    pub path: Path,
}

impl RowRun {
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
    /// Kernels read it where it is.
    InPlace,
    /// It takes the next victim's slot, if it has the higher score. Otherwise kernels read it where it is.
    Fetch,
    /// [`crate::Host::compute`] takes it, in steps of up to [`crate::Limits::helped`] tokens.
    Cpu,
}

/// Two extents of VRAM. Weights in RAM are copied into one while kernels read the other, so each byte crosses once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    pub bays: [Place; 2],
    pub bay_bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// For each matrix, runs that cover it in order. A routed matrix has none: see [`crate::Directory`].
    pub matrices: Vec<Vec<RowRun>>,
    pub vectors: Vec<Place>,
    /// [`crate::Needs::scratch`] bytes in the back end's fastest tier.
    pub scratch: Place,
    /// [`crate::Needs::exchange`] bytes in RAM.
    pub exchange: Place,
    pub misses: Misses,
    /// Whether experts may be on disk, so that each layer waits for [`crate::Host::routed`].
    pub experts_supplied: bool,
    pub ring: Option<Ring>,
    /// Whether runs read the pages that they share together.
    pub shares_reads: bool,
    /// By a step's tokens: the share of each run on [`Path::Cpu`] that the CPU keeps. Past the end it keeps all.
    pub cpu_keeps: Vec<f64>,
}

impl Placement {
    /// A placement in which nothing moves.
    pub fn fixed(matrices: Vec<Vec<RowRun>>, vectors: Vec<Place>, scratch: Place, exchange: Place) -> Self {
        let (misses, experts_supplied, cpu_keeps) = (Misses::None, false, Vec::new());
        Self {
            matrices,
            vectors,
            scratch,
            exchange,
            misses,
            experts_supplied,
            ring: None,
            shares_reads: true,
            cpu_keeps,
        }
    }

    /// The same, with the rows that the CPU does not keep in a step of this size left to the back end.
    pub fn for_tokens(&self, graph: &Graph, tokens: usize) -> Cow<'_, Self> {
        let Some(&kept) = self.cpu_keeps.get(tokens).filter(|&&kept| kept < 1.0) else { return Cow::Borrowed(self) };
        let mut placement = self.clone();
        for (runs, matrix) in placement.matrices.iter_mut().zip(&graph.matrices) {
            let split = |run: RowRun| {
                let kept =
                    if run.path == Path::Cpu { (run.strips.len() as f64 * kept) as usize } else { run.strips.len() };
                run.split(run.strips.end - kept, matrix.strip_bytes())
            };
            *runs = std::mem::take(runs).into_iter().flat_map(split).collect();
        }
        Cow::Owned(placement)
    }
}
