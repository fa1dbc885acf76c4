//! Sixteen lanes in plain Rust, so that any x86-64 CPU tests the kernel bodies in the shape that AVX-512 gives them.

use std::array::from_fn;

use half::f16;
use outcore_ops::layout::{CELL, PLANE, STRIP};

use super::lanes::Simd;

#[derive(Clone, Copy)]
pub struct Emulated;

type Lanes = [u32; 16];

/// Methods as formulas for lane `i`. They stay out of line, which keeps the build short.
macro_rules! lanewise {
    ($i:ident; $($name:ident($($argument:ident: $type:ty),*) = $lane:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $type),*) -> Lanes {
            from_fn(|$i| bytemuck::cast($lane))
        }
    )*};
}

fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

fn cell_of(lane: usize) -> usize {
    lane % 4 * 4 + lane / 4
}

impl Simd for Emulated {
    type Vector = Lanes;
    const REGISTERS: usize = 32;
    const DOT_LIMIT: usize = i32::MAX as usize / (4 * 127);

    lanewise! {
        i;
        and(a: Lanes, b: Lanes) = a[i] & b[i];
        xor(a: Lanes, b: Lanes) = a[i] ^ b[i];
        shift_left(a: Lanes, bits: usize) = a[i] << bits;
        shift_right(a: Lanes, bits: usize) = a[i] >> bits;
        shift_right_signed(a: Lanes, bits: usize) = a[i] as i32 >> bits;
        add_integers(a: Lanes, b: Lanes) = a[i].wrapping_add(b[i]);
        to_float(a: Lanes) = a[i] as i32 as f32;
        add(a: Lanes, b: Lanes) = float(a[i]) + float(b[i]);
        sub(a: Lanes, b: Lanes) = float(a[i]) - float(b[i]);
        mul(a: Lanes, b: Lanes) = float(a[i]) * float(b[i]);
        mul_add(a: Lanes, b: Lanes, c: Lanes) = float(a[i]).mul_add(float(b[i]), float(c[i]));
        max(a: Lanes, b: Lanes) = if float(a[i]) > float(b[i]) { a[i] } else { b[i] };
        dot(run: Lanes, weights: Lanes, inputs: Lanes) = (weights[i].to_le_bytes().iter().zip(inputs[i].to_le_bytes()))
            .fold(run[i] as i32, |sum, (&weight, input)| sum + i32::from(weight) * i32::from(input as i8));
        end_dot(run: Lanes) = run[i];
        dot_pairs(small: Lanes, signed: Lanes) = [0, 16].map(|at| {
            let product = |at: u32| i16::from((small[i] >> at) as u8) * i16::from((signed[i] >> at) as i8);
            product(at) + product(at + 8)
        });
        dot_shorts(sums: Lanes, a: Lanes, b: Lanes) = [0, 16].iter()
            .fold(sums[i] as i32, |sum, at| sum + i32::from((a[i] >> at) as i16) * i32::from((b[i] >> at) as i16));
        translate(bytes: Lanes, table: [u8; 16]) = bytes[i].to_le_bytes().map(|byte| table[usize::from(byte)]);
        gather(table: &[u32], indices: Lanes) = table[indices[i] as usize % table.len()];
        row_words(words: [&[u8; 4 * STRIP]; 2]) = words[cell_of(i) / STRIP].as_chunks::<4>().0[cell_of(i) % STRIP];
        in_order(a: Lanes) = a[(0..16).position(|lane| cell_of(lane) == i).unwrap()];
        widen(cells: [&[f16; 8]; 2]) = cells[i / 8][i % 8].to_f32();
    }

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn prefetch(self, _: *const u8) {}

    #[inline(never)]
    fn splat(self, bits: u32) -> Lanes {
        [bits; 16]
    }

    #[inline(never)]
    fn words(self, planes: [&[u8; PLANE]; 2]) -> [Lanes; 4] {
        let word = |cell: usize, w: usize| planes[cell / STRIP][cell % STRIP * CELL..].as_chunks().0[w];
        from_fn(|w| from_fn(|lane| u32::from_le_bytes(word(cell_of(lane), w))))
    }

    #[inline(never)]
    fn halves(self, a: Lanes) -> [Lanes; 2] {
        [0, 16].map(|shift| a.map(|lane| f16::from_bits((lane >> shift) as u16).to_f32().to_bits()))
    }

    fn narrow(self, floats: [f32; 8]) -> [f16; 8] {
        floats.map(f16::from_f32)
    }
}
