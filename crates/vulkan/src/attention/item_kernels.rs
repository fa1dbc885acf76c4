//! Which kernel takes attention's work items in a step, and how many query rows an item has.

use outcore_ops::layout::SEGMENT;
use outcore_ops::{Graph, Heads, Run};

use crate::description::{Hardware, MatrixUnits};
use crate::{Features, Workaround};

/// KV is split while a batch would otherwise have fewer items than this for each KV head.
const ENOUGH_ITEMS: usize = 64;
/// The subgroups of a workgroup that attends on matrix units.
pub const SUBGROUPS: usize = 8;
/// The patches in a tile of attention_latent.comp.
pub const LATENT_STEP: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    #[default]
    Threads,
    MatrixUnits(MatrixUnits),
    /// When the many rows of a tile are full, this kernel is about twice as fast with heads of 128, and 1.5 times with
    /// 256. It cannot split KV.
    Tiles {
        units: MatrixUnits,
        step: usize,
        /// The subgroups that share each row.
        team: usize,
    },
    /// The one kernel on matrix units for latent attention.
    Latent(MatrixUnits),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ItemKernel {
    pub method: Method,
    /// The query rows of a workgroup.
    pub rows: usize,
    /// The tokens of a work item.
    pub tokens: usize,
}

impl ItemKernel {
    /// The kernel for layers with so many query heads to a KV head. Tiles take only some of a token's heads where all
    /// of them would leave more than one row in 32 empty.
    fn new(method: Method, rows: usize, gqa_ratio: usize) -> Self {
        let fills = |heads: &usize| gqa_ratio.is_multiple_of(*heads) && rows % heads <= rows / 32;
        let heads = match method {
            Method::Tiles { .. } => (2..=gqa_ratio).rfind(fills).unwrap_or(1),
            Method::Threads | Method::MatrixUnits(_) | Method::Latent(_) => gqa_ratio,
        };
        let tokens = (rows / heads).max(1);
        Self { method, rows: if method == Method::Threads { rows.min(tokens * heads) } else { rows }, tokens }
    }

    /// The workgroups that share an item's query heads of one KV head.
    pub fn parts(self, gqa_ratio: usize) -> usize {
        gqa_ratio.div_ceil(self.rows / self.tokens)
    }

    /// A workgroup's multiply-adds for each position and dimension, as a submission counts them. Those of tiles
    /// count half, for they are faster, and each cut costs them more.
    pub fn work(self) -> usize {
        if matches!(self.method, Method::Tiles { .. }) { self.rows } else { 2 * self.rows }
    }

    /// Whether a workgroup of a split step reads each byte of KV once. Threads read a latent again as the values.
    pub fn reads_once(self, heads: &Heads) -> bool {
        heads.latent.is_none() || matches!(self.method, Method::Latent(_))
    }

    pub fn items(self, runs: &[Run]) -> usize {
        runs.iter().map(|run| run.tokens.div_ceil(self.tokens)).sum()
    }

    /// The segments of all items.
    pub fn reads(self, runs: &[Run]) -> usize {
        runs.iter().map(|run| run.tokens.div_ceil(self.tokens) * run.segments()).sum()
    }
}

/// The kernels that the sliding-window layers can take, or those that the full layers can. The layers of one kind share
/// their work items, so the largest head among them counts.
pub struct ItemKernels {
    /// The kernels that can split a step, each with its rows, which ascend.
    small: Vec<(Method, usize)>,
    tiles: Option<(Method, usize)>,
}

impl ItemKernels {
    pub fn new(hardware: Hardware, features: Features, graph: &Graph, sliding: bool) -> Self {
        let layers = || graph.attentions().filter(|layer| layer.ring.is_some() == sliding);
        let head_size = layers().map(|layer| layer.heads.value_size()).fold(0, usize::max);
        if layers().any(|layer| layer.heads.latent.is_some()) {
            return Self::for_latents(hardware, features, head_size);
        }
        Self::for_heads(hardware, features, head_size, layers().all(|layer| layer.format().is_plain()))
    }

    /// For KV whose keys are its values too.
    pub fn for_latents(hardware: Hardware, features: Features, value_size: usize) -> Self {
        match units_for_attention(hardware, features) {
            Some(units) => Self { small: latent_kernels(hardware, units), tiles: None },
            None => Self::for_heads(hardware, features, value_size, true),
        }
    }

    /// KV `is_plain` if it is all f16.
    pub fn for_heads(hardware: Hardware, features: Features, head_size: usize, is_plain: bool) -> Self {
        let fits = |rows: &usize| fits_on_units(hardware, head_size, *rows);
        let with = |method| move |rows| (method, rows);
        let workarounds = hardware.workarounds;
        let has_fewer_fragments = workarounds.has(Workaround::FewerFragments);
        let may_use_units = !(has_fewer_fragments && head_size > 256);
        // Quantized KV takes more registers on its way into a tile.
        let most_step = if has_fewer_fragments && !is_plain { 2 } else { 4 };
        match units_for_attention(hardware, features).filter(|_| may_use_units && fits(&16)) {
            Some(units) => Self {
                small: [16, 32].into_iter().filter(fits).map(with(Method::MatrixUnits(units))).collect(),
                tiles: tiles(hardware, units, head_size, most_step),
            },
            None => {
                // A workgroup's queries take at most 16 KiB, beside a latent's rotary part.
                let most_rows = match workarounds.has(Workaround::FewRegisters) {
                    true => 2048 / head_size.max(256),
                    false => 4096 / head_size.max(256),
                };
                let sizes = [1, 2, 4, 8, 16].into_iter().filter(|&rows| rows <= most_rows);
                Self { small: sizes.map(with(Method::Threads)).collect(), tiles: None }
            }
        }
    }

    pub fn all(&self, gqa_ratio: usize) -> impl Iterator<Item = ItemKernel> {
        self.small.iter().chain(&self.tiles).map(move |&(method, rows)| ItemKernel::new(method, rows, gqa_ratio))
    }

    /// The kernel for tokens that each read KV of their own.
    pub fn for_one_token(&self, gqa_ratio: usize) -> ItemKernel {
        let small = self.small.iter().find(|(_, rows)| *rows >= gqa_ratio).or(self.small.last());
        let &(method, rows) = small.expect("a kernel has a size");
        ItemKernel { method, rows: if method == Method::Threads { rows.min(gqa_ratio) } else { rows }, tokens: 1 }
    }

    /// Chooses the kernel for segments that up to `readers` tokens read together, of several runs if any are `shared`.
    /// Returns whether it pays to split KV too.
    pub fn choose(&self, runs: &[Run], gqa_ratio: usize, readers: usize, shared: bool) -> (ItemKernel, bool) {
        let wanted = readers * gqa_ratio;
        let kernel = |&(method, rows)| ItemKernel::new(method, rows, gqa_ratio);
        let small = self.small.iter().find(|(_, rows)| *rows >= wanted).or(self.small.last());
        let small = small.map(kernel).expect("a kernel has a size");
        let are_few = small.items(runs) < ENOUGH_ITEMS;
        // A step with no KV has little to split, and the self-check's is one.
        let is_fresh = runs.iter().all(|run| run.start == 0);
        let reads = |kernel: &ItemKernel| kernel.reads(runs) * kernel.parts(gqa_ratio);
        let pays = |it: &ItemKernel| is_fresh || !are_few && 7 * reads(it) <= 4 * reads(&small);
        match self.tiles.as_ref().map(kernel).filter(|tiles| !shared && wanted >= tiles.rows && pays(tiles)) {
            Some(tiles) => (tiles, false),
            None => (small, are_few || shared),
        }
    }
}

fn units_for_attention(hardware: Hardware, features: Features) -> Option<MatrixUnits> {
    hardware.units.filter(|_| features.float_matrices && hardware.workarounds.allow_attention_on_units())
}

/// Whether shared memory holds what attention_units.comp declares: queries, scores and weights for each row, and the
/// subgroups' corners.
fn fits_on_units(hardware: Hardware, head_size: usize, rows: usize) -> bool {
    let weights = if head_size > 128 { 0 } else { 272 };
    rows * ((2 * head_size + 16) + 528 + weights + 12) + 10240 + 64 <= hardware.shared_bytes
}

/// The method of attention_latent.comp with two teams, and with four if their results fit the registers and their scores
/// the shared memory.
fn latent_kernels(hardware: Hardware, units: MatrixUnits) -> Vec<(Method, usize)> {
    let has_four = hardware.has_many_registers && 4 * units.m * (528 + 12) + 64 <= hardware.shared_bytes;
    [2].into_iter().chain(has_four.then_some(4)).map(|teams| (Method::Latent(units), teams * units.m)).collect()
}

/// The method and the rows of attention_tiles.comp, if heads of this size fit its registers and its shared memory.
fn tiles(hardware: Hardware, units: MatrixUnits, head_size: usize, most_step: usize) -> Option<(Method, usize)> {
    let team = head_size.div_ceil(128).max(1);
    let largest_team = if hardware.has_many_registers { 2 } else { 1 };
    let rows = SUBGROUPS / team * units.m;
    let fits = |step: &usize| 2 * SEGMENT * (2 * step + 1) * 16 + rows * (88 * team + 4) + 64 <= hardware.shared_bytes;
    let step = [most_step, 2].into_iter().find(fits)?;
    // A team's weights must fit one tile.
    let suits = team == 1 || team <= largest_team && rows * (SEGMENT / 8 + 1) <= SEGMENT * (2 * step + 1);
    (suits && units.has_half_results && (units.m..=4 * units.m).contains(&units.lanes))
        .then_some((Method::Tiles { units, step, team }, rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_every_head_and_leave_few_rows_empty() {
        let units = MatrixUnits::choose(&[[16; 3]], &[[16; 3]], &[], 32).unwrap();
        for (rows, gqa_ratio) in
            [32, 64, 128].into_iter().flat_map(|rows| (1..=140).map(move |gqa_ratio| (rows, gqa_ratio)))
        {
            let kernel = ItemKernel::new(Method::Tiles { units, step: 4, team: 1 }, rows, gqa_ratio);
            let live = kernel.tokens * gqa_ratio;
            let all = kernel.parts(gqa_ratio) * rows;
            assert!(live <= all && 32 * live >= 31 * all, "{kernel:?} for {gqa_ratio}");
        }
    }
}
