//! NEON, with and without the dot-product instructions. A vector is a pair of registers, which has a lane for each row
//! of a strip, in the rows' own order.
//!
//! The instructions whose intrinsics the oldest supported Rust lacks are written in assembly.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast, pod_read_unaligned};
use half::f16;
use outcore_ops::layout::{PLANE, STRIP};

use super::lanes::Simd;

type Pair = [uint32x4_t; 2];

/// Methods that are the same expression for each register of a pair. It sees the arguments before the semicolon as one
/// register each, of whichever type it needs.
macro_rules! lanewise {
    ($($name:ident($($pair:ident),* $(; $other:ident: $type:ty)?) = $register:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)] // an expression may call only safe functions
        fn $name(self, $($pair: Pair,)* $($other: $type)?) -> Pair {
            let mut out = self.zero();
            for side in 0..2 {
                $(let $pair = cast($pair[side]);)*
                // SAFETY: `self` exists only where the CPU has the instructions, none of which reads or writes memory.
                out[side] = cast(unsafe { $register });
            }
            out
        }
    )*};
}

#[derive(Clone, Copy)]
pub struct Neon<const DOTPROD: bool>(());

impl<const DOTPROD: bool> Neon<DOTPROD> {
    /// NEON itself is part of the target.
    pub fn detect() -> Option<Self> {
        (!DOTPROD || is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type Vector = Pair;
    const REGISTERS: usize = 16;
    const DOT_LIMIT: usize = i32::MAX as usize / (4 * 127);
    const SIGNED_WEIGHTS: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found the feature.
        if DOTPROD { unsafe { with_dotprod(body) } } else { plain(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: the instruction is a hint, and never faults.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
    }

    lanewise! {
        and(a, b) = vandq_u32(a, b);
        xor(a, b) = veorq_u32(a, b);
        shift_left(a; bits: usize) = vshlq_u32(a, vdupq_n_s32(bits as i32));
        shift_right(a; bits: usize) = vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        shift_right_signed(a; bits: usize) = vshlq_s32(a, vdupq_n_s32(-(bits as i32)));
        add_integers(a, b) = vaddq_u32(a, b);
        to_float(a) = vcvtq_f32_s32(a);
        translate(bytes; table: [u8; 16]) = vqtbl1q_u8(cast(table), bytes);
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        // NEON's own maximum differs for NaN and for zeros of two signs.
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        dot(run, weights, inputs) =
            if DOTPROD { sdot(run, weights, inputs) } else { widening_dot(run, weights, inputs) };
        dot_pairs(small, signed) = pair_products(small, signed);
        dot_shorts(sums, a, b) = vaddq_s32(sums, short_products(a, b));
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Pair {
        // SAFETY: NEON is part of the target.
        [unsafe { vdupq_n_u32(bits) }; 2]
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: Pair) -> Pair {
        let mut lanes: [u32; 8] = cast(indices);
        for lane in &mut lanes {
            *lane = table[*lane as usize & (table.len() - 1)];
        }
        cast(lanes)
    }

    #[inline(always)]
    fn end_dot(self, run: Pair) -> Pair {
        run
    }

    #[inline(always)]
    fn words(self, planes: [&[u8; PLANE]; 2]) -> [Pair; 4] {
        let cells: [[uint32x4_t; 4]; 2] = pod_read_unaligned(planes[0]);
        let low = transpose(cells[0]);
        let high = transpose(cells[1]);
        [[low[0], high[0]], [low[1], high[1]], [low[2], high[2]], [low[3], high[3]]]
    }

    #[inline(always)]
    fn row_words(self, words: [&[u8; 4 * STRIP]; 2]) -> Pair {
        cast(*words[0])
    }

    #[inline(always)]
    fn in_order(self, a: Pair) -> Pair {
        a
    }

    #[inline(always)]
    fn halves(self, a: Pair) -> [Pair; 2] {
        let [first, second] = cast(a);
        // SAFETY: NEON is part of the target.
        unsafe { [widen(vuzp1q_u16(first, second)), widen(vuzp2q_u16(first, second))] }
    }

    #[inline(always)]
    fn widen(self, cells: [&[f16; 8]; 2]) -> Pair {
        widen(cast(*cells[0]))
    }

    #[inline(always)]
    fn narrow(self, floats: [f32; 8]) -> [f16; 8] {
        let [low, high]: Pair = cast(floats);
        let halves: uint16x8_t;
        // SAFETY: the instructions are part of the target, and use only these registers.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                halves = out(vreg) halves,
                low = in(vreg) low,
                high = in(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        cast(halves)
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: this function has the feature, and the instruction uses only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// [`sdot`] for a CPU that lacks it.
#[inline(always)]
fn widening_dot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: NEON is part of the target.
    unsafe { vpadalq_s16(sums, pair_products(a, b)) }
}

/// The sum of each two neighbours' products, which fits in 16 bits since `b` is within ±127.
#[inline(always)]
fn pair_products(a: int8x16_t, b: int8x16_t) -> int16x8_t {
    // SAFETY: NEON is part of the target.
    unsafe { vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)) }
}

#[inline(always)]
fn short_products(a: int16x8_t, b: int16x8_t) -> int32x4_t {
    // SAFETY: NEON is part of the target.
    unsafe { vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)) }
}

#[inline(always)]
fn transpose([a, b, c, d]: [uint32x4_t; 4]) -> [uint32x4_t; 4] {
    // SAFETY: NEON is part of the target.
    unsafe {
        let ac = [vzip1q_u32(a, c), vzip2q_u32(a, c)];
        let bd = [vzip1q_u32(b, d), vzip2q_u32(b, d)];
        [vzip1q_u32(ac[0], bd[0]), vzip2q_u32(ac[0], bd[0]), vzip1q_u32(ac[1], bd[1]), vzip2q_u32(ac[1], bd[1])]
    }
}

/// Eight f16s as floats.
#[inline(always)]
fn widen(halves: uint16x8_t) -> Pair {
    let (low, high);
    // SAFETY: the instructions are part of the target, and use only these registers.
    unsafe {
        asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            halves = in(vreg) halves,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}
