//! [`packing::expand`] on whole registers, which the compiler does not reliably find by itself.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use outcore_formats::BlockType;
use outcore_ops::layout::{BLOCK, GROUP_BLOCKS, PLANE, STRIP};
use outcore_ops::packing::{self, RawUnit, UNIT};

use super::lanes::Simd;
use crate::kernels::LINE;

#[inline(always)]
pub fn expand<S: Simd>(simd: S, kind: BlockType, columns: usize, strip: &[u8], group: usize, out: &mut RawUnit) {
    let blocks = GROUP_BLOCKS.min(columns / BLOCK - group * GROUP_BLOCKS);
    let planes = strip[group * UNIT.bytes(GROUP_BLOCKS)..][..UNIT.bytes(blocks)].as_chunks::<PLANE>().0;
    let headers = packing::headers(columns, strip, group);
    let bytes = size_of::<S::Vector>();
    let mut bases = [[0; 4]; STRIP];
    for row in 0..STRIP {
        bases[row] = [u32::from(headers[row].base) * 0x0080_0080; 4];
    }
    let bases: &[u8; PLANE] = bytemuck::cast_ref(&bases);
    let read = |plane: &[u8; PLANE], part: usize| -> S::Vector { pod_read_unaligned(&plane[part * bytes..][..bytes]) };
    for (block, out) in out[..blocks].iter_mut().enumerate() {
        let three = &planes[block / 4 * 3..][..3];
        let plain = &planes[UNIT.plane(block)..][..2];
        // The product fetches the start of the next unit. Fetching its end here keeps memory busy in between.
        for line in 3 * block..3 * block + 3 {
            simd.prefetch(
                planes
                    .as_ptr()
                    .cast::<u8>()
                    .wrapping_add(2 * UNIT.bytes(GROUP_BLOCKS) - (3 * GROUP_BLOCKS - line) * LINE),
            );
        }
        for part in 0..PLANE / bytes {
            let codes = if block % 4 < 3 {
                read(&three[block % 4], part)
            } else {
                let mut codes = simd.zero();
                for i in 0..3 {
                    let bits = simd.shift_right(read(&three[i], part), 12 - 4 * i);
                    codes = simd.xor(codes, simd.and(bits, simd.splat(0x000f_000f << (4 * i))));
                }
                codes
            };
            let low = read(&plain[0], part);
            let high = read(&plain[1], part);
            let bases = read(bases, part);
            let words = [
                raw_word(simd, kind, low, simd.shift_left(codes, 7), bases),
                raw_word(simd, kind, rotated(simd, low), simd.shift_left(codes, 4), bases),
                raw_word(simd, kind, high, simd.shift_left(codes, 1), bases),
                raw_word(simd, kind, rotated(simd, high), simd.shift_right(codes, 2), bases),
            ];
            for plane in 0..4 {
                cast_slice_mut(&mut out[plane])[part] = words[plane];
            }
        }
    }
    packing::restore_exceptions(kind, columns, strip, group, out);
}

#[inline(always)]
fn rotated<S: Simd>(simd: S, plain: S::Vector) -> S::Vector {
    simd.xor(simd.shift_left(plain, 8), simd.shift_right(plain, 24))
}

/// `codes` and `bases` are where BF16 has its exponents.
#[inline(always)]
fn raw_word<S: Simd>(simd: S, kind: BlockType, plain: S::Vector, codes: S::Vector, bases: S::Vector) -> S::Vector {
    let exponents = simd.add_integers(simd.and(codes, simd.splat(0x0380_0380)), bases);
    if kind == BlockType::BF16 {
        return simd.xor(simd.and(plain, simd.splat(0x807f_807f)), exponents);
    }
    let size = simd.xor(simd.and(plain, simd.splat(0x007f_007f)), exponents);
    simd.xor(simd.shift_left(size, 3), simd.and(plain, simd.splat(0x8000_8000)))
}
