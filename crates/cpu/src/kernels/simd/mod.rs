//! Kernels written once, over [`Simd`]. Operations on rows are the scalar definitions, which the compiler vectorizes.
// Counted loops over small arrays are what the compiler reliably unrolls into registers.
#![allow(clippy::needless_range_loop)]

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod attention;
#[cfg(all(test, target_arch = "x86_64"))]
pub mod emulated;
mod floats;
mod fp8;
mod lanes;
mod matrix;
mod packed;
mod quantized;
mod recur;
mod unpack;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::f16;
use outcore_formats::BlockType;
use outcore_ops::layout::BLOCK;
use outcore_ops::scalar::{self, Choice, RecurrentHead, RecurrentToken, math};
use outcore_ops::{Activation, Heads, Norm, Pairing};

use self::attention::Attention;
use self::floats::Floats;
use self::lanes::{Simd, vectorized};
use self::quantized::{Input, Quantized};
use self::unpack::{Coded, FloatHalves, Gridded, Halved, Paired, Raised, Scaled, SixBits, TopBit, ZeroPoints};
use super::{EmitSegment, EmitStrips, Folds, Form, Kernels, MatMulTask, Queries, Scored, Workspace};

/// Calls a function of `matrix` with the weights of a block type. After `as` comes one whose tiles it shares.
macro_rules! for_kind {
    ($kind:expr, $function:ident $arguments:tt) => {
        for_kind!($kind, $function $arguments, ID:
            Q2_0 => Paired<S, ID>,
            Q4_0 => Scaled<S, ID>,
            Q4_1 => Raised<S, Scaled<S, ID>> as SixBits<S, { BlockType::Q4_K as u32 }>,
            Q5_0 => TopBit<S, Scaled<S, ID>>,
            Q5_1 => Raised<S, TopBit<S, Scaled<S, ID>>> as TopBit<S, SixBits<S, { BlockType::Q5_K as u32 }>>,
            Q8_0 => Scaled<S, ID>,
            Q2_K => Halved<S, ID>,
            Q3_K => TopBit<S, Halved<S, ID>>,
            Q4_K => SixBits<S, ID>,
            Q5_K => TopBit<S, SixBits<S, ID>>,
            Q6_K => Halved<S, ID>,
            IQ1_S => Coded<Gridded<S, ID>> as Coded<Scaled<S, { BlockType::MXFP4 as u32 }>>,
            IQ1_M => Coded<Gridded<S, ID>>,
            IQ2_XXS => Coded<Gridded<S, ID>>,
            IQ2_XS => Coded<Gridded<S, ID>> as Coded<Gridded<S, { BlockType::IQ2_S as u32 }>>,
            IQ2_S => Coded<Gridded<S, ID>>,
            IQ3_XXS => Coded<Gridded<S, ID>> as Coded<Gridded<S, { BlockType::IQ2_XXS as u32 }>>,
            IQ3_S => Coded<Gridded<S, ID>> as Coded<Scaled<S, { BlockType::MXFP4 as u32 }>>,
            IQ4_XS => Coded<Scaled<S, ID>> as Coded<Scaled<S, { BlockType::IQ4_NL as u32 }>>,
            IQ4_NL => Coded<Scaled<S, ID>>,
            MXFP4 => Coded<Scaled<S, ID>>,
            NVFP4 => Coded<FloatHalves<S, ID>> as Coded<Gridded<S, { BlockType::IQ1_M as u32 }>>,
            Q4_BF16 => Scaled<S, ID> as Scaled<S, { BlockType::Q4_0 as u32 }>,
            INT4_G32 => ZeroPoints<S, ID>,
            INT4_G64 => ZeroPoints<S, ID> as ZeroPoints<S, { BlockType::INT4_G32 as u32 }>,
            INT4_G128 => ZeroPoints<S, ID> as ZeroPoints<S, { BlockType::INT4_G32 as u32 }>,
            INT4_F32 => ZeroPoints<S, ID> as ZeroPoints<S, { BlockType::INT4_G32 as u32 }>,
        )
    };
    ($kind:expr, $function:ident $arguments:tt, $id:ident: $($name:ident => $unpacker:ty $(as $like:ty)?,)*) => {
        match $kind {
            BlockType::F32 => matrix::$function::<S, Floats<floats::F32>> $arguments,
            BlockType::F16 => matrix::$function::<S, Floats<floats::F16>> $arguments,
            BlockType::BF16 => matrix::$function::<S, Floats<floats::BF16>> $arguments,
            BlockType::F8_E4M3 => matrix::$function::<S, fp8::Fp8> $arguments,
            $(BlockType::$name => {
                const $id: u32 = BlockType::$name as u32;
                matrix::$function::<S, Quantized<$unpacker $(, $like)?>> $arguments
            })*
        }
    };
}

pub struct Vectorized<S>(pub S);

impl<S: Simd> Kernels for Vectorized<S> {
    fn norm(&self, input: &[f32], weight: &[f32], norm: Norm, out: &mut [f32]) {
        out.copy_from_slice(input);
        vectorized!(self.0, scalar::norm(out, weight, norm));
    }

    fn glu(&self, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
        vectorized!(self.0, scalar::glu(activation, gate, up, out));
    }

    fn add(&self, base: &[f32], delta: &[f32], factors: [f32; 2], out: &mut [f32]) {
        vectorized!(self.0, scalar::add(base, delta, factors, out));
    }

    fn cap(&self, input: &[f32], limit: f32, out: &mut [f32]) {
        vectorized!(self.0, scalar::cap(input, limit, out));
    }

    fn moe_combine(&self, slots: &[f32], choices: &[Choice], scales: Option<&[f32]>, out: &mut [f32]) {
        vectorized!(self.0, scalar::moe_combine(slots, choices, scales, out));
    }

    fn recur(&self, head: &RecurrentHead, state: &mut [f32], token: RecurrentToken, out: &mut [f32]) {
        vectorized!(self.0, scalar::recur(recur::Passes(self.0), head, state, token, out));
    }

    fn index_scores(&self, queries: &[f32], weights: Option<&[f32]>, keys: &[Scored]) -> Scored {
        vectorized!(self.0, scalar::index_scores(queries, weights, keys))
    }

    fn encoded_bytes(&self, form: Form, columns: usize) -> usize {
        match form {
            Form::Quantized => columns / BLOCK * size_of::<Input>(),
            Form::Rounded => columns * size_of::<f32>(),
        }
    }

    fn encode(&self, form: Form, input: &[f32], out: &mut [u8]) {
        vectorized!(self.0, {
            match form {
                Form::Quantized => quantized::quantize(input.as_chunks().0, cast_slice_mut(out)),
                Form::Rounded => {
                    for (x, out) in input.iter().zip(cast_slice_mut(out)) {
                        *out = math::round11(*x);
                    }
                }
            }
        });
    }

    fn strips_together(&self, kind: BlockType, inputs: usize) -> usize {
        for_kind!(kind, strips_together(inputs))
    }

    fn matmul(&self, task: MatMulTask, workspace: &mut Workspace, emit: &mut EmitStrips) {
        for_kind!(task.kind, matmul(self.0, task, workspace, emit));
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
        match norm {
            Some((weight, norm)) => self.norm(head, weight, norm, copy),
            None => copy.copy_from_slice(head),
        }
        let rotations = rotations.as_chunks().0;
        let rotate =
            |a: &mut f32, b: &mut f32, [cos, sin]: [f32; 2]| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        vectorized!(self.0, {
            match pairing {
                Pairing::Adjacent => {
                    copy.as_chunks_mut().0.iter_mut().zip(rotations).for_each(|([a, b], by)| rotate(a, b, *by));
                }
                Pairing::Halves => {
                    let (low, high) = copy.split_at_mut(rotations.len());
                    low.iter_mut().zip(high).zip(rotations).for_each(|((a, b), by)| rotate(a, b, *by));
                }
            }
            for (mut cell, out) in copy.as_chunks::<8>().0.iter().copied().zip(out.as_chunks_mut().0) {
                for x in &mut cell {
                    *x = x.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
                }
                *out = self.0.narrow(cell);
            }
        });
    }

    fn attend(&self, queries: Queries, segments: Range<usize>, workspace: &mut Workspace, (folds, vectors): Folds) {
        let size = queries.format.value_size();
        let mut attention = Attention::new(self.0, queries, &mut workspace.room());
        for segment in segments {
            let seeing = attention.run(segment);
            vectorized!(self.0, {
                for query in seeing {
                    let (fold, vector) = attention.result(query);
                    folds[query].add(&mut vectors[query * size..][..size], fold, vector);
                }
            });
        }
    }

    fn attend_segments(
        &self,
        queries: Queries,
        segments: Range<usize>,
        workspace: &mut Workspace,
        emit: &mut EmitSegment,
    ) {
        let mut attention = Attention::new(self.0, queries, &mut workspace.room());
        for segment in segments {
            for query in attention.run(segment) {
                let (fold, vector) = attention.result(query);
                emit(query, segment, fold, vector);
            }
        }
    }
}
