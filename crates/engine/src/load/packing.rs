//! Finds how much room each 16-bit matrix needs when it is packed without loss.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use outcore_ops::packing::{Packing, exceptions};
use outcore_ops::{Graph, Matrix, MatrixId};

use super::reader::{Extent, WeightReader};
use crate::error::Error;
use crate::model::Model;
use crate::progress::Progress;
use crate::runtime::Runtime;

/// A matrix stays raw unless packing saves one part in this many.
const LEAST_SAVING: usize = 10;
/// The time of a smaller dense matrix is mostly latency, which unpacking doubles. Such matrices stay raw as long as they
/// are at most one part in so many of the model.
const SMALL_BYTES: usize = 10 << 20;
const SMALL_SHARE: usize = 16;
/// The worst of all strips needs about this much more room than a sample's, as one part in so many.
const SAMPLE_MARGIN: usize = 4;

/// How much of the weights to read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Survey {
    /// A strip of each matrix, which is enough to plan with.
    Sample,
    /// All, which loading needs.
    Whole,
}

/// The model with every matrix packed that gains by it.
pub(crate) fn packed(runtime: &Runtime, model: &Model, survey: Survey, progress: Progress) -> Result<Model, Error> {
    let matrices = &model.graph.matrices;
    let is_small = |matrix: &Matrix| Packing::suits(matrix.kind) && matrix.stack == 1 && matrix.bytes() < SMALL_BYTES;
    let small_bytes: usize = matrices.iter().filter(|matrix| is_small(matrix)).map(Matrix::bytes).sum();
    let packs_small = small_bytes > matrices.iter().map(Matrix::stack_bytes).sum::<usize>() / SMALL_SHARE;
    let is_candidate = |matrix: &Matrix| Packing::suits(matrix.kind) && (packs_small || !is_small(matrix));
    let mut extents = Vec::new();
    for (index, matrix) in matrices.iter().enumerate().filter(|(_, it)| is_candidate(it)) {
        let whole = |expert| Extent::unplaced(model, MatrixId(index), expert);
        match survey {
            Survey::Sample => extents.push(Extent { strips: matrix.strips() / 2..matrix.strips() / 2 + 1, ..whole(0) }),
            Survey::Whole => extents.extend((0..matrix.stack).map(whole)),
        }
    }
    // Experts trade slots with those of other layers, so their matrices of one shape get the same room.
    let key = |index: usize| {
        let Matrix { kind, columns, rows, stack, .. } = model.graph.matrices[index];
        (kind, columns, rows, (stack == 1).then_some(index))
    };
    let needs = Mutex::new(BTreeMap::new());
    let count = |piece: &Extent, stored: &[u8], _: &mut Vec<u8>| {
        let key @ (kind, columns, ..) = key(piece.matrix.0);
        let found = exceptions(kind, columns, stored);
        let mut needs = needs.lock().expect("a reader panicked");
        let most: &mut Option<usize> = needs.entry(key).or_insert(found);
        *most = most.zip(found).map(|(most, found)| most.max(found));
        Ok(())
    };
    WeightReader::new(runtime, model, false)?.read(&extents, &count, progress)?;

    let (needs, mut graph) = (needs.into_inner().expect("a reader panicked"), Graph::clone(&model.graph));
    for (index, matrix) in graph.matrices.iter_mut().enumerate() {
        let room = |most: usize| most + if survey == Survey::Sample { most / SAMPLE_MARGIN } else { 0 };
        let packing = needs.get(&key(index)).copied().flatten().map(|most| Packing { exceptions: room(most) });
        let raw = matrix.strip_bytes();
        matrix.packing = packing.filter(|packing| packing.strip_bytes(matrix.columns) <= raw - raw / LEAST_SAVING);
    }
    Ok(model.with_graph(Arc::new(graph)))
}
