//! Which weights a large step copies into VRAM just before their use, so that each byte crosses PCIe once.

use outcore_ops::{
    ExpertLayer, Graph, MatrixId, Misses, Op, Path, Place, Placement, RowRun, Rows, StagedPieces, WeightLoad,
};

/// While a step has at most so many choices for each expert, text leaves enough experts unchosen that waiting for the
/// routing costs less than streaming them all.
const ROUTE_FIRST_CHOICES: usize = 16;

/// The most tokens of a step that moves only the experts which it has chosen.
pub(crate) fn route_first_tokens(layers: &[ExpertLayer]) -> usize {
    layers.iter().map(|layer| ROUTE_FIRST_CHOICES * layer.experts.len() / layer.used).min().unwrap_or(0)
}

/// Two staging buffers of one size in VRAM. Weights in RAM are copied into one while kernels read the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DoubleBuffer {
    pub buffers: [Place; 2],
    pub bytes_each: usize,
}

impl DoubleBuffer {
    /// Gives a placement a load for each product or layer of experts that has weights in RAM, and points its streamed
    /// rows at their staging buffers.
    pub(crate) fn stream(self, graph: &Graph, placement: &mut Placement, is_in_ram: impl Fn(Place) -> bool) {
        let products = graph.matmul_groups();
        let layers = graph.expert_layers();
        if placement.misses != Misses::None {
            placement.route_first_tokens = placement.route_first_tokens.max(route_first_tokens(&layers));
        }
        for op in &graph.ops {
            let Op::MatMul { input, matrix, .. } = *op else { continue };
            let layer = layers.iter().position(|layer| layer.matrices[0].0 == matrix);
            let mut load = WeightLoad {
                matrix,
                layer,
                moves: Vec::new(),
                from_disk: false,
                staging: self.buffers[placement.loads.len() % 2],
                staging_bytes: self.bytes_each,
            };
            // The few rows that give logits read each weight once anyway.
            let gives_logits = graph.shape(input).rows == Rows::Outputs;
            let product = products.iter().find(|product| product.matrices[0] == matrix && !gives_logits);
            for &MatrixId(id) in product.iter().flat_map(|product| &product.matrices) {
                let strip_bytes = graph.matrices[id].strip_bytes();
                for run in std::mem::take(&mut placement.matrices[id]) {
                    let staged = is_in_ram(run.place).then(|| load.add(run.place, run.strips.len(), strip_bytes));
                    load.from_disk |= run.path == Path::Disk;
                    placement.matrices[id].extend(split(run, staged.flatten(), strip_bytes));
                }
            }
            if layer.is_some() || !load.moves.is_empty() {
                placement.loads.push(load);
            }
        }
    }
}

/// A run's first strips in their staging buffer, and the rest where they were.
fn split(run: RowRun, staged: Option<StagedPieces>, strip_bytes: usize) -> impl Iterator<Item = RowRun> {
    let StagedPieces { place, count } = staged.unwrap_or(StagedPieces { place: run.place, count: 0 });
    let cut = run.strips.start + count;
    let first = RowRun { strips: run.strips.start..cut, place, path: run.path };
    let rest = RowRun { strips: cut..run.strips.end, place: run.place.after(count * strip_bytes), path: run.path };
    [first, rest].into_iter().filter(|run| !run.strips.is_empty())
}
