//! The CPU's share of a GPU's step.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use outcore_ops::kv_chunks::{AttentionPart, AttentionTask, SEGMENT_PAGES};
use outcore_ops::layout::{SEGMENT, STRIP};
use outcore_ops::{ExpertTask, Graph, Matrix, MatrixStrips, RowTask, VectorId};

use crate::Cpu;
use crate::expert_share::ExpertShare;
use crate::kernels::{Form, Queries};
use crate::matmul::{MatMulPart, multiply};
use crate::pool::piece;
use crate::slabs::Grid;
use crate::step::attend::{Tile, span};

/// A task of attention takes this many segments, so that it can fetch all but the first ahead.
const TASK_SEGMENTS: usize = 4;

/// Computes what a GPU leaves to the CPU, with the bits of the scalar code.
pub struct CpuShare {
    cpu: Cpu,
    experts: ExpertShare,
    results: Vec<f32>,
}

/// Strips, and the rows of floats that go through them.
struct Part<'a> {
    matrix: &'a Matrix,
    first_strip: usize,
    weights: &'a [u8],
    inputs: Vec<&'a [f32]>,
    /// How many results to keep for each input.
    width: usize,
}

/// A tile of queries, and the segments that one thread takes it over.
struct SegmentTask<'a> {
    tile: Tile,
    segments: Range<usize>,
    tokens: &'a Range<usize>,
    pages: &'a [&'a [u8]],
    /// The first row of its part's results.
    first_row: usize,
}

impl CpuShare {
    /// The share is computed on the threads of `cpu`.
    pub fn new(cpu: Cpu) -> Self {
        Self { cpu, experts: ExpertShare::default(), results: Vec::new() }
    }

    /// Tasks of experts need a copy of each of [`Graph::expert_biases`].
    pub fn add_bias(&mut self, id: VectorId, values: Vec<f32>) {
        self.experts.biases.insert(id, values);
    }

    pub fn compute_rows(&mut self, graph: &Graph, RowTask { input, strips }: RowTask) -> &[f32] {
        let part = |MatrixStrips { id, first, weights }| {
            let matrix = &graph.matrices[id.0];
            let bytes = <[u8]>::len(weights);
            let inputs = input.chunks(matrix.groups * matrix.columns).collect();
            Part { matrix, first_strip: first, weights, inputs, width: bytes / matrix.strip_bytes() * STRIP }
        };
        self.results = self.matmul(&strips.into_iter().map(part).collect::<Vec<_>>());
        &self.results
    }

    pub fn compute_experts(&mut self, graph: &Graph, task: ExpertTask) {
        self.experts.compute(graph, task, &*self.cpu.kernels, &mut self.cpu.pool());
    }

    pub fn attend(&mut self, AttentionTask { layer, queries, parts, vectors, states }: AttentionTask) {
        let heads = &layer.heads;
        let format = layer.format();
        let mut tasks = Vec::new();
        let mut row = 0;
        let vectors = Grid::over(vectors, heads.queries * heads.value_size());
        let states = Grid::over(states, 2 * heads.queries);
        for AttentionPart { tokens, pages } in &parts {
            let segments = pages.len() / SEGMENT_PAGES;
            for range in (0..segments.div_ceil(TASK_SEGMENTS)).map(|index| piece(index, TASK_SEGMENTS, segments)) {
                let tiles = Tile::all(heads, tokens.clone(), Queries::MAX);
                tasks.extend(tiles.map(|tile| SegmentTask {
                    tile,
                    segments: range.clone(),
                    tokens,
                    pages,
                    first_row: row,
                }));
            }
            row += segments * tokens.len();
        }
        self.cpu.pool().run(tasks.len(), &|task, workspace| {
            let SegmentTask { tile, segments, tokens, pages, first_row } = &tasks[task];
            let members: Vec<(usize, usize)> = tile.members(heads).collect();
            let head = |&(token, head): &(usize, usize)| &queries[span(token * heads.queries + head, heads.size)];
            let queries = Queries {
                heads: &members.iter().map(head).collect::<Vec<_>>().concat(),
                format,
                lengths: &vec![segments.end * SEGMENT; members.len()],
                starts: &[],
                scale: heads.scale,
                page: &|index| &pages[index][span(tile.kv, format.bytes())],
            };
            self.cpu.kernels.attend_segments(
                queries,
                segments.clone(),
                workspace,
                &mut |query, segment, fold, vector| {
                    let (token, head) = members[query];
                    let row = first_row + segment * tokens.len() + token - tokens.start;
                    // SAFETY: one task has this query and this segment.
                    unsafe {
                        vectors.write(row, span(head, vector.len())).copy_from_slice(vector);
                        states.write(row, span(head, 2)).copy_from_slice(&[fold.maximum, fold.sum]);
                    }
                },
            );
        });
    }

    /// Returns each part's rows in turn.
    fn matmul(&mut self, parts: &[Part]) -> Vec<f32> {
        let key = |part: &Part, input: &[f32]| (input.as_ptr().addr(), Form::of(part.matrix.kind));
        let rows = parts.iter().flat_map(|part| part.inputs.iter().map(move |&input| (key(part, input), input)));
        let encoded: BTreeMap<_, _> = rows.map(|(key, input)| (key, (input, OnceLock::new()))).collect();
        let tasks: Vec<_> = encoded.iter().collect();
        self.cpu.pool().run(tasks.len(), &|task, _| {
            let (&(_, form), &(input, ref words)) = tasks[task];
            words.get_or_init(|| {
                let Some(form) = form else { return input.to_vec() };
                let mut words = vec![0.0; self.cpu.kernels.encoded_bytes(form, input.len()) / size_of::<f32>()];
                self.cpu.kernels.encode(form, input, bytemuck::cast_slice_mut(&mut words));
                words
            });
        });
        let form = |key| bytemuck::cast_slice(encoded[&key].1.get().expect("each row has been encoded"));
        let forms = |part: &Part| part.inputs.iter().map(|row| form(key(part, row))).collect();
        let inputs: Vec<Vec<&[u8]>> = parts.iter().map(forms).collect();
        let rows: Vec<usize> = (0..inputs.iter().map(Vec::len).max().unwrap_or(0)).collect();

        let mut results = vec![0.0; parts.iter().map(|part| part.inputs.len() * part.width).sum()];
        let mut rest = &mut results[..];
        let mut matmul_parts = Vec::new();
        for (&Part { matrix, first_strip, weights, width, .. }, inputs) in parts.iter().zip(&inputs) {
            let output = Grid::over(rest.split_off_mut(..inputs.len() * width).expect("each part has room"), width);
            matmul_parts.push(MatMulPart {
                matrix,
                first_strip,
                weights,
                inputs,
                rows: &rows,
                output,
                first_column: 0,
            });
        }
        // SAFETY: each part has borrowed an output of its own.
        unsafe { multiply(&*self.cpu.kernels, &mut self.cpu.pool(), &matmul_parts) };
        results
    }
}
