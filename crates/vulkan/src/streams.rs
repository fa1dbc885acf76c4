//! Which weights go through the ring. They come in *loads*, one for each product or layer of experts, and loads take
//! the two bays by turns. What a bay has no room for is read where it is.

use outcore_ops::{ExpertLayer, Graph, MatrixId, Move, Op, Path, Place, Placement, Ring, RowRun, Rows};

pub struct Load {
    /// The first matrix of its product or layer.
    pub matrix: MatrixId,
    /// The layer, if these are experts. Their moves are made for each step.
    pub layer: Option<usize>,
    pub moves: Vec<Move>,
    /// Whether its sources are filled only when the step gets there.
    pub supplied: bool,
    bay: Place,
    room: usize,
}

impl Load {
    /// Finds room in the bay for up to `count` things of `size` from `from`. Returns where they go, and how many.
    pub fn add(&mut self, from: Place, count: usize, size: usize) -> Option<(Place, usize)> {
        let used = self.moves.last().map_or(0, |last| last.to.offset + last.bytes - self.bay.offset);
        let used = used.next_multiple_of(Place::GRANULE);
        let (to, count) = (self.bay.after(used), count.min((self.room - used) / size));
        self.moves.extend((count > 0).then_some(Move { from, to, bytes: count * size }));
        (count > 0).then_some((to, count))
    }
}

/// Lists the loads in order, and points the placement's streamed runs at their bays.
pub fn plan(
    graph: &Graph,
    layers: &[ExpertLayer],
    placement: &mut Placement,
    in_ram: impl Fn(Place) -> bool,
) -> Vec<Load> {
    let Some(Ring { bays, bay_bytes }) = placement.ring else { return Vec::new() };
    let (products, mut loads) = (graph.products(), Vec::new());
    for op in &graph.ops {
        let Op::Project { input, matrix, .. } = *op else { continue };
        let layer = layers.iter().position(|layer| layer.matrices[0].0 == matrix);
        let supplied = layer.is_some() && placement.experts_supplied;
        let mut load = Load { matrix, layer, moves: Vec::new(), supplied, bay: bays[loads.len() % 2], room: bay_bytes };
        // The few rows that give logits read each weight once anyway.
        let product = products.iter().find(|it| it.matrices[0] == matrix && graph.shape(input).rows != Rows::Outputs);
        for id in product.iter().flat_map(|product| &product.matrices) {
            let strip_bytes = graph.matrices[id.0].strip_bytes();
            for RowRun { strips, place, path } in std::mem::take(&mut placement.matrices[id.0]) {
                let moved = in_ram(place).then(|| load.add(place, strips.len(), strip_bytes)).flatten();
                let (to, count) = moved.unwrap_or((place, 0));
                let parts = [
                    (strips.start..strips.start + count, to),
                    (strips.start + count..strips.end, place.after(count * strip_bytes)),
                ];
                let parts = parts.into_iter().filter(|(strips, _)| !strips.is_empty());
                placement.matrices[id.0].extend(parts.map(|(strips, place)| RowRun { strips, place, path }));
                load.supplied |= path == Path::Supplied;
            }
        }
        if layer.is_some() || !load.moves.is_empty() {
            loads.push(load);
        }
    }
    loads
}
