//! Gives dense rows and experts' slots their extents.

use outcore_ops::{ExpertLayer, MatrixId, MemoryId, Misses, Move, Path, Place, RowRun};

use crate::arena::SlabGroup;
use crate::blocks::{Home, portions};
use crate::experts::Slots;
use crate::footprint::Footprint;
use crate::pinning::Pinning;
use crate::rows::Span;
use crate::tier_split::{InRam, InVram, PrefillWorkspace};
use crate::{Account, Arena, Demand, DoubleBuffer, OverBudget};

/// Where the parts of the prefill workspace are.
pub(super) struct WorkspacePlaces {
    pub scratch: Place,
    scratch_bytes: usize,
    pub weight_staging: Option<DoubleBuffer>,
}

impl WorkspacePlaces {
    pub fn append(arena: &mut Arena, sizes: PrefillWorkspace) -> Result<Self, OverBudget> {
        let device = arena.budgets.fastest();
        let mut append = |bytes| arena.append(device, Account::PrefillWorkspace, bytes);
        let scratch = append(sizes.scratch)?;
        let weight_staging = match sizes.weight_staging {
            0 => None,
            bytes_each => Some(DoubleBuffer { buffers: [append(bytes_each)?, append(bytes_each)?], bytes_each }),
        };
        Ok(Self { scratch, scratch_bytes: sizes.scratch, weight_staging })
    }

    /// The whole workspace, as room for weights.
    pub fn free_list(&self) -> FreeList {
        let mut extents = vec![FreeExtent { place: self.scratch, bytes: self.scratch_bytes }];
        if let Some(DoubleBuffer { buffers, bytes_each }) = self.weight_staging {
            extents.extend(buffers.map(|place| FreeExtent { place, bytes: bytes_each }));
        }
        FreeList(extents)
    }
}

struct FreeExtent {
    place: Place,
    bytes: usize,
}

/// The parts of the prefill workspace that no weights have been given yet.
#[derive(Default)]
pub(super) struct FreeList(Vec<FreeExtent>);

impl FreeList {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|extent| extent.bytes)
    }

    /// Takes `bytes` from the shortest extent that has them.
    fn take(&mut self, bytes: usize) -> Option<Place> {
        let extent = self.0.iter_mut().filter(|extent| extent.bytes >= bytes).min_by_key(|extent| extent.bytes)?;
        let place = extent.place;
        *extent = FreeExtent { place: place.after(bytes), bytes: extent.bytes - bytes };
        Some(place)
    }
}

/// Rows that stay in memory.
#[derive(Clone)]
pub(super) struct PlacedSpan {
    span: Span,
    place: Place,
    is_in_vram: bool,
}

/// Gives all rows of a graph's tables their extents.
pub(super) fn place_tables(footprint: &Footprint, arena: &mut Arena) -> Result<Vec<PlacedSpan>, OverBudget> {
    let host = arena.budgets.memories.host;
    let spans = footprint.tables.spans(0..footprint.tables.count(), arena.slab_limit());
    spans
        .map(|span| Ok(PlacedSpan { place: arena.append_rows_in_ram(host, span.bytes)?, span, is_in_vram: false }))
        .collect()
}

/// The runs of each dense matrix in the two phases.
pub(super) struct DenseRuns {
    pub decode: Vec<Vec<RowRun>>,
    pub prefill: Vec<Vec<RowRun>>,
    /// See [`super::Layout::refill`].
    pub refill: Vec<Move>,
    pub bytes_on_disk: usize,
}

impl DenseRuns {
    /// Adds rows that both phases read from one place.
    fn push(&mut self, span: &Span, place: Place, path: Path) {
        let run = RowRun { strips: span.strips.clone(), place, path };
        self.decode[span.matrix.0].push(run.clone());
        self.prefill[span.matrix.0].push(run);
    }

    /// Adds rows that prefill reads from RAM, and decode from where `refill` copies them to.
    fn push_in_workspace(&mut self, span: &Span, refill: Move) {
        let run = |place| RowRun { strips: span.strips.clone(), place, path: Path::Direct };
        self.decode[span.matrix.0].push(run(refill.to));
        self.prefill[span.matrix.0].push(run(refill.from));
        self.refill.push(refill);
    }

    /// Gives the CPU the end of a run, up to about `bytes`, and returns how many more it should take.
    fn give_to_cpu(&mut self, matrix: MatrixId, run: usize, strip_bytes: usize, bytes: usize) -> usize {
        let whole = RowRun { path: Path::Cpu, ..self.decode[matrix.0][run].clone() };
        let taken = whole.strips.len().min(bytes.div_ceil(strip_bytes));
        self.decode[matrix.0].splice(run..=run, whole.split(whole.strips.end - taken, strip_bytes));
        bytes.saturating_sub(taken * strip_bytes)
    }
}

pub(super) struct WeightPlacer<'a> {
    pub demand: &'a Demand<'a>,
    pub footprint: &'a Footprint<'a>,
    pub vram: &'a InVram,
    pub ram: &'a InRam,
    pub pinning: &'a Pinning,
    /// Whether the CPU takes a share of decode steps.
    pub has_cpu_share: bool,
    pub arena: &'a mut Arena,
    pub workspace: FreeList,
}

impl WeightPlacer<'_> {
    /// Gives the blocks of dense rows their slabs. Returns each product's spans in them.
    fn spans_in_blocks(&mut self) -> Result<Vec<Vec<PlacedSpan>>, OverBudget> {
        let mut products = vec![Vec::new(); self.footprint.products.len()];
        for (index, block) in self.vram.blocks.rows.iter().enumerate() {
            let group = if block.is_ceded { SlabGroup::CededRowBlocks } else { SlabGroup::RowBlocks };
            let memory = match block.is_ceded {
                true if self.pinning.pageable_blocks[index] => MemoryId::Pageable,
                true => self.arena.budgets.memories.host,
                false => self.arena.budgets.fastest(),
            };
            let mut place = self.arena.add_block(group, index, memory, block.bytes)?;
            for (product, span) in &block.spans {
                products[*product].push(PlacedSpan { span: span.clone(), place, is_in_vram: !block.is_ceded });
                place = place.after(span.bytes);
            }
        }
        Ok(products)
    }

    /// For each product, how much of its ceded rows the prefill workspace holds. They get what the home's own rows leave
    /// of it, from the product with the least on, which saves the most hand-overs.
    fn ceded_bytes_in_workspace(&self, in_blocks: &[Vec<PlacedSpan>]) -> Vec<usize> {
        let Home { rows, decode_rows, .. } = &self.vram.home;
        let products = self.footprint.products.iter().enumerate();
        let promised = products.map(|(index, product)| product.bytes(rows[index]..decode_rows[index])).sum();
        let mut spare = self.workspace.lengths().sum::<usize>().saturating_sub(promised);
        let ceded = |spans: &Vec<PlacedSpan>| spans.iter().filter(|it| !it.is_in_vram).map(|it| it.span.bytes).sum();
        let mut bytes: Vec<usize> = in_blocks.iter().map(ceded).collect();
        let mut least_first = Vec::from_iter(0..bytes.len());
        least_first.sort_by_key(|&index| bytes[index]);
        for index in least_first {
            bytes[index] = bytes[index].min(spare);
            spare -= bytes[index];
        }
        bytes
    }

    /// A product's pieces go, in order, to blocks, the prefill workspace, pageable RAM, pinned RAM for the GPU and then
    /// for the CPU, and the disk.
    pub fn dense_runs(&mut self, tables: &[PlacedSpan]) -> Result<DenseRuns, OverBudget> {
        let in_blocks = self.spans_in_blocks()?;
        let mut ceded_in_workspace = self.ceded_bytes_in_workspace(&in_blocks);
        let Self { demand, footprint, vram, ram, pinning, has_cpu_share, arena, workspace } = self;
        let Home { rows, decode_rows, .. } = &vram.home;
        let host = arena.budgets.memories.host;
        let slab_limit = arena.slab_limit();
        let empty = vec![Vec::new(); demand.graph.matrices.len()];
        let mut runs = DenseRuns { decode: empty.clone(), prefill: empty, refill: Vec::new(), bytes_on_disk: 0 };
        tables.iter().for_each(|rows| runs.push(&rows.span, rows.place, Path::Direct));
        let disk_staging = match ram.on_disk.disk_staging_bytes {
            0 => Vec::new(),
            bytes => vec![arena.append(host, Account::Stream, bytes)?, arena.append(host, Account::Stream, bytes)?],
        };
        let mut disk_staging = disk_staging.iter().cycle();

        for (index, (product, mut spans)) in footprint.products.iter().zip(in_blocks).enumerate() {
            let on_disk = ram.on_disk.starts[index]..product.count();
            let pinned = pinning.first_pinned[index]..on_disk.start;
            for (memory, pieces) in [(MemoryId::Pageable, rows[index]..pinned.start), (host, pinned)] {
                for span in product.spans(pieces, slab_limit) {
                    spans.push(PlacedSpan {
                        place: arena.append_rows_in_ram(memory, span.bytes)?,
                        span,
                        is_in_vram: false,
                    });
                }
            }

            let mut runs_in_ram = Vec::new();
            let mut bytes_in_ram = 0;
            for PlacedSpan { span: whole, place, is_in_vram } in spans {
                if is_in_vram {
                    runs.push(&whole, place, Path::Direct);
                    continue;
                }
                let place_of = |span: &Span| place.after(product.bytes(whole.pieces.start..span.pieces.start));
                let is_ceded = whole.pieces.start < rows[index];
                let mut next = whole.pieces.start;
                loop {
                    let longest = workspace.lengths().max().unwrap_or(0);
                    let room = if is_ceded { longest.min(ceded_in_workspace[index]) } else { longest };
                    let Some(span) = product.span(next..decode_rows[index].clamp(next, whole.pieces.end), room) else {
                        break;
                    };
                    let to = workspace.take(span.bytes).expect("the span fits");
                    runs.push_in_workspace(&span, Move { from: place_of(&span), to, bytes: span.bytes });
                    ceded_in_workspace[index] -= if is_ceded { span.bytes } else { 0 };
                    next = span.pieces.end;
                }
                if let Some(rest) = product.span(next..whole.pieces.end, slab_limit) {
                    runs_in_ram.push((rest.matrix, runs.decode[rest.matrix.0].len()));
                    runs.push(&rest, place_of(&rest), Path::Direct);
                    bytes_in_ram += rest.bytes;
                }
            }
            let bytes_in_vram = (product.bytes(0..on_disk.start) - bytes_in_ram) as f64;
            let bytes_in_ram = bytes_in_ram as f64;
            let mut for_cpu =
                if *has_cpu_share { demand.rates.cpu_bytes(bytes_in_vram, bytes_in_ram) as usize } else { 0 };
            runs_in_ram.retain(|(id, _)| *has_cpu_share && (demand.cpu_takes)(demand.graph.matrices[id.0].kind));
            let (pinned, pageable): (Vec<_>, Vec<_>) =
                runs_in_ram.into_iter().partition(|&(id, run)| arena.memory(runs.decode[id.0][run].place) == host);
            // The CPU takes all that is pageable, and then pinned rows up to its share.
            for (id, run) in pageable {
                let whole = &mut runs.decode[id.0][run];
                whole.path = Path::Cpu;
                for_cpu = for_cpu.saturating_sub(whole.strips.len() * demand.graph.matrices[id.0].strip_bytes());
            }
            for (id, run) in pinned.into_iter().rev() {
                for_cpu = runs.give_to_cpu(id, run, demand.graph.matrices[id.0].strip_bytes(), for_cpu);
            }

            if !on_disk.is_empty() {
                let buffer = disk_staging.next().expect("rows on disk have staging buffers");
                for span in product.spans(on_disk.clone(), slab_limit) {
                    runs.push(&span, buffer.after(product.bytes(on_disk.start..span.pieces.start)), Path::Disk);
                }
                runs.bytes_on_disk += product.bytes(on_disk);
            }
        }
        Ok(runs)
    }

    /// The slots of each class. Experts get what the dense rows have left of the prefill workspace.
    pub fn expert_slots(&mut self) -> Result<Vec<Slots>, OverBudget> {
        let Self { footprint, vram, ram, pinning, arena, workspace, .. } = self;
        let fastest = arena.budgets.fastest();
        let host = arena.budgets.memories.host;
        let classes = footprint.classes.len();
        let in_workspace = footprint.experts_fitting(&footprint.expert_counts(), workspace.lengths().sum());
        let slab_limit = arena.slab_limit();
        let mut slots = Vec::new();
        for (index, (class, blocks)) in footprint.classes.iter().zip(&vram.blocks.experts).enumerate() {
            let mut add_blocks = |group: SlabGroup, blocks: Vec<(MemoryId, usize)>| {
                let mut slots = Vec::new();
                for (block, (memory, count)) in blocks.into_iter().enumerate() {
                    let start = arena.add_block(group, block * classes + index, memory, count * class.bytes)?;
                    slots.extend((0..count).map(|slot| start.after(slot * class.bytes)));
                }
                Ok(slots)
            };
            // Without host copies, each ceded block has a slab of RAM to itself, so that the others stay as they are.
            let has_host_copies = vram.home.experts[index] < class.members && ram.experts[index] == class.members;
            let mut left = ram.experts[index];
            let mut in_ram = Vec::new();
            for &count in blocks.ceded.iter().filter(|_| !has_host_copies) {
                in_ram.extend(Some(count.min(left)).filter(|&count| count > 0));
                left = left.saturating_sub(count);
            }
            in_ram.splice(0..0, portions(left, slab_limit / class.bytes));
            let mut to_pin = ram.experts[index] - pinning.pageable_experts[index];
            let by_memory = |count: usize| {
                let pinned = count.min(to_pin);
                to_pin -= pinned;
                [(host, pinned), (MemoryId::Pageable, count - pinned)]
            };
            let in_ram = in_ram.into_iter().flat_map(by_memory).filter(|&(_, count)| count > 0).collect();

            let outside_vram = class.members - blocks.slots();
            slots.push(Slots {
                vram: add_blocks(SlabGroup::ExpertBlocks, blocks.held.iter().map(|&count| (fastest, count)).collect())?,
                ram: add_blocks(SlabGroup::ExpertsInRam, in_ram)?,
                workspace: (0..in_workspace[index].min(outside_vram))
                    .map_while(|_| workspace.take(class.bytes))
                    .collect(),
            });
        }
        Ok(slots)
    }

    /// What decode steps do with a chosen expert that is not in VRAM.
    pub fn misses(&self, slots: &[Slots]) -> Misses {
        let all = self.footprint.expert_counts();
        let is_pageable = self.pinning.has_pageable_experts();
        if self.vram.experts == all || self.ram.experts == all && self.arena.budgets.vram.is_none() && !is_pageable {
            return Misses::None;
        }
        let cpu_may_take = self.has_cpu_share && cpu_takes_experts(self.demand, self.footprint);
        if is_pageable {
            return match (self.pinning.decode_stages_experts, cpu_may_take) {
                (false, _) => Misses::Split,
                (true, true) => Misses::Cpu,
                (true, false) => Misses::InPlace,
            };
        }
        let has_slots = slots.iter().any(|slots| slots.vram.len() + slots.workspace.len() > 0);
        let is_quicker = |layer: &ExpertLayer| self.demand.rates.cpu_takes_experts(layer.bytes as f64);
        match (has_slots && self.ram.allows_fetching(self.footprint), cpu_may_take) {
            (true, true) => Misses::Split,
            (true, false) => Misses::Fetch,
            (false, true) if self.footprint.expert_layers.iter().all(is_quicker) => Misses::Cpu,
            (false, _) => Misses::InPlace,
        }
    }
}

/// Whether the CPU gives the GPU's bits for every matrix of experts.
pub(super) fn cpu_takes_experts(demand: &Demand, footprint: &Footprint) -> bool {
    let mut matrices = footprint.expert_layers.iter().flat_map(|layer| &layer.matrices);
    matrices.all(|(id, _)| (demand.cpu_takes)(demand.graph.matrices[id.0].kind))
}
