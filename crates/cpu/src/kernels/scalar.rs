//! The definitions, called as they are.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use outcore_formats::BlockType;
use outcore_ops::layout::{BLOCK, GROUP, PAGE, SEGMENT};
use outcore_ops::packing::{RawUnit, expand};
use outcore_ops::scalar::{self, Choice, InputBlock, RecurrentHead, RecurrentToken, math};
use outcore_ops::{Activation, Heads, Norm, Pairing};

use super::{EmitSegment, EmitStrips, Folds, Form, Kernels, MatMulTask, Queries, Scored, Workspace};

pub struct Scalar;

impl Kernels for Scalar {
    fn norm(&self, input: &[f32], weight: &[f32], norm: Norm, out: &mut [f32]) {
        out.copy_from_slice(input);
        scalar::norm(out, weight, norm);
    }

    fn glu(&self, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
        scalar::glu(activation, gate, up, out);
    }

    fn add(&self, base: &[f32], delta: &[f32], factors: [f32; 2], out: &mut [f32]) {
        scalar::add(base, delta, factors, out);
    }

    fn cap(&self, input: &[f32], limit: f32, out: &mut [f32]) {
        scalar::cap(input, limit, out);
    }

    fn moe_combine(&self, slots: &[f32], choices: &[Choice], scales: Option<&[f32]>, out: &mut [f32]) {
        scalar::moe_combine(slots, choices, scales, out);
    }

    fn recur(&self, head: &RecurrentHead, state: &mut [f32], token: RecurrentToken, out: &mut [f32]) {
        scalar::recur(scalar::ScalarPasses, head, state, token, out);
    }

    fn index_scores(&self, queries: &[f32], weights: Option<&[f32]>, keys: &[Scored]) -> Scored {
        scalar::index_scores(queries, weights, keys)
    }

    fn encoded_bytes(&self, form: Form, columns: usize) -> usize {
        match form {
            Form::Quantized => columns / BLOCK * size_of::<InputBlock>(),
            Form::Rounded => columns * size_of::<f32>(),
        }
    }

    fn encode(&self, form: Form, input: &[f32], out: &mut [u8]) {
        match form {
            Form::Quantized => {
                input.as_chunks().0.iter().zip(cast_slice_mut(out)).for_each(|(x, out)| *out = scalar::quantize(x));
            }
            Form::Rounded => input.iter().zip(cast_slice_mut(out)).for_each(|(x, out)| *out = math::round11(*x)),
        }
    }

    fn strips_together(&self, _: BlockType, _: usize) -> usize {
        1
    }

    fn matmul(&self, task: MatMulTask, _: &mut Workspace, emit: &mut EmitStrips) {
        let MatMulTask { kind, columns, packing, strips, inputs } = task;
        let mut expanded = vec![RawUnit::default(); packing.map_or(0, |_| columns.div_ceil(GROUP))];
        for (strip, mut weights) in strips.chunks_exact(task.strip_bytes()).enumerate() {
            if packing.is_some() {
                for (group, unit) in expanded.iter_mut().enumerate() {
                    expand(kind, columns, weights, group, unit);
                }
                weights = cast_slice(&expanded);
            }
            for (index, input) in inputs.iter().enumerate() {
                let results = if kind.is_quantized() {
                    scalar::matmul_quantized(kind, weights, cast_slice(input))
                } else {
                    scalar::matmul_floats(kind, weights, cast_slice(input))
                };
                emit(index, strip, &results);
            }
        }
    }

    fn prepare_head(
        &self,
        head: &[f32],
        norm: Option<(&[f32], Norm)>,
        pairing: Pairing,
        rotations: &[f32],
        out: &mut [f16],
    ) {
        let copy = &mut [0.0; Heads::MAX_SIZE][..head.len()];
        copy.copy_from_slice(head);
        scalar::prepare_head(copy, norm, pairing, rotations, out);
    }

    fn attend(&self, queries: Queries, segments: Range<usize>, workspace: &mut Workspace, (folds, vectors): Folds) {
        self.attend_segments(queries, segments, workspace, &mut |query, _, fold, vector| {
            folds[query].add(&mut vectors[query * vector.len()..][..vector.len()], fold, vector);
        });
    }

    fn attend_segments(&self, queries: Queries, segments: Range<usize>, _: &mut Workspace, emit: &mut EmitSegment) {
        let Queries { heads, format, lengths, scale, page, .. } = queries;
        let halves = format.halves();
        let pages = lengths[lengths.len() - 1].div_ceil(PAGE);
        let mut plain = vec![f16::ZERO; SEGMENT / PAGE * halves];
        for (segment, first) in segments.map(|segment| (segment, segment * SEGMENT)) {
            for (index, out) in (first / PAGE..pages).zip(plain.chunks_mut(halves)) {
                format.expand(page(index), out, |floats| floats.map(f16::from_f32));
            }
            let page = |index: usize| &plain[(index - first / PAGE) * halves..][..halves];
            for (index, (query, &length)) in heads.chunks_exact(format.size).zip(lengths).enumerate() {
                if length > first {
                    let seen = first + queries.hidden(index, segment)..length.min(first + SEGMENT);
                    let (fold, vector) = scalar::attend(query, scale, seen, page);
                    emit(index, segment, fold, &vector[..format.value_size()]);
                }
            }
        }
    }
}
