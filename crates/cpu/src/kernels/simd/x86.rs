//! AVX2 and AVX-512. Cells are in the order that a transposition within each 128 bits leaves: lane `i` has cell
//! `i % 4 * (LANES / 4) + i / 4`.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use half::f16;
use outcore_ops::layout::{PLANE, STRIP};

use super::lanes::Simd;

/// Methods whose bodies use an instruction set's intrinsics, on values alone.
macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only where the CPU has the instructions, none of which reads or writes memory.
            unsafe { $body }
        }
    )*};
}

/// Methods that are one intrinsic on whole vectors.
macro_rules! lanewise {
    ($($name:ident($($argument:ident),*) = $intrinsic:ident;)*) => {
        methods! {$($name($($argument: Self::Vector),*) -> Self::Vector { cast($intrinsic($(cast($argument)),*)) })*}
    };
}

/// Transposes words, four by four, within each 128 bits of four vectors.
macro_rules! transpose {
    ($rows:expr, $low32:ident, $high32:ident, $low64:ident, $high64:ident) => {{
        let [a, b, c, d] = $rows;
        let ab = [$low32(a, b), $high32(a, b)];
        let cd = [$low32(c, d), $high32(c, d)];
        [$low64(ab[0], cd[0]), $high64(ab[0], cd[0]), $low64(ab[1], cd[1]), $high64(ab[1], cd[1])]
    }};
}

/// Gathers take signed indices.
#[inline(always)]
fn last_index(table: &[u32]) -> u32 {
    assert!((1..=1 << 31).contains(&table.len()));
    table.len() as u32 - 1
}

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = __m256i;
    const REGISTERS: usize = 16;
    // A run is kept in 16 bits, each of which takes two byte positions.
    const DOT_LIMIT: usize = i16::MAX as usize / (2 * 127);

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { compiled(body) }
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: __m256i) -> __m256i {
        let mask = self.splat(last_index(table));
        // SAFETY: the CPU has the instruction, and no masked index is past the table's last.
        unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), self.and(indices, mask)) }
    }

    lanewise! {
        and(a, b) = _mm256_and_si256;
        xor(a, b) = _mm256_xor_si256;
        add_integers(a, b) = _mm256_add_epi32;
        to_float(a) = _mm256_cvtepi32_ps;
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        mul_add(a, b, c) = _mm256_fmadd_ps;
        max(a, b) = _mm256_max_ps;
        dot_pairs(small, signed) = _mm256_maddubs_epi16;
    }

    methods! {
        prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        splat(bits: u32) -> __m256i { _mm256_set1_epi32(bits as i32) }
        shift_left(a: __m256i, bits: usize) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        shift_right(a: __m256i, bits: usize) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        shift_right_signed(a: __m256i, bits: usize) -> __m256i { _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        dot(run: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            // The limit rules out saturation. Asking for it keeps the compiler from reordering sums, and spilling.
            _mm256_adds_epi16(run, _mm256_maddubs_epi16(weights, inputs))
        }
        dot_shorts(sums: __m256i, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
        end_dot(run: __m256i) -> __m256i { _mm256_madd_epi16(run, _mm256_set1_epi16(1)) }
        words(planes: [&[u8; PLANE]; 2]) -> [__m256i; 4] {
            let rows: [__m256i; 4] = pod_read_unaligned(planes[0]);
            transpose!(rows, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32, _mm256_unpacklo_epi64, _mm256_unpackhi_epi64)
        }
        row_words(words: [&[u8; 4 * STRIP]; 2]) -> __m256i {
            _mm256_permutevar8x32_epi32(cast(*words[0]), cast([0, 2, 4, 6, 1, 3, 5, 7]))
        }
        translate(bytes: __m256i, table: [u8; 16]) -> __m256i { _mm256_shuffle_epi8(cast([table; 2]), bytes) }
        in_order(a: __m256i) -> __m256i { _mm256_permutevar8x32_epi32(a, cast([0, 4, 1, 5, 2, 6, 3, 7])) }
        halves(a: __m256i) -> [__m256i; 2] {
            let apart = _mm256_shuffle_epi8(a, cast([[0_u8, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]; 2]));
            let [low, high] = cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(apart));
            [cast(_mm256_cvtph_ps(low)), cast(_mm256_cvtph_ps(high))]
        }
        widen(cells: [&[f16; 8]; 2]) -> __m256i { cast(_mm256_cvtph_ps(cast(*cells[0]))) }
        narrow(floats: [f32; 8]) -> [f16; 8] { cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats))) }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| found).map(|_| Self(()))
    }
}

impl Simd for Avx512 {
    type Vector = __m512i;
    const REGISTERS: usize = 32;
    const DOT_LIMIT: usize = i32::MAX as usize / (4 * 127);

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn compiled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { compiled(body) }
    }

    #[inline(always)]
    fn end_dot(self, run: __m512i) -> __m512i {
        run
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: __m512i) -> __m512i {
        let mask = self.splat(last_index(table));
        // SAFETY: the CPU has the instruction, and no masked index is past the table's last.
        unsafe { _mm512_i32gather_epi32::<4>(self.and(indices, mask), table.as_ptr().cast()) }
    }

    lanewise! {
        and(a, b) = _mm512_and_si512;
        xor(a, b) = _mm512_xor_si512;
        add_integers(a, b) = _mm512_add_epi32;
        to_float(a) = _mm512_cvtepi32_ps;
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        mul_add(a, b, c) = _mm512_fmadd_ps;
        max(a, b) = _mm512_max_ps;
        dot(run, weights, inputs) = _mm512_dpbusd_epi32;
        dot_pairs(small, signed) = _mm512_maddubs_epi16;
        dot_shorts(sums, a, b) = _mm512_dpwssd_epi32;
    }

    methods! {
        prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        splat(bits: u32) -> __m512i { _mm512_set1_epi32(bits as i32) }
        shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        shift_right_signed(a: __m512i, bits: usize) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        words(planes: [&[u8; PLANE]; 2]) -> [__m512i; 4] {
            let ([a, b], [c, d]): ([__m512i; 2], [__m512i; 2]) =
                (pod_read_unaligned(planes[0]), pod_read_unaligned(planes[1]));
            let rows = [a, b, c, d];
            transpose!(rows, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64)
        }
        row_words(words: [&[u8; 4 * STRIP]; 2]) -> __m512i {
            let cells = cast([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]);
            _mm512_permutexvar_epi32(cells, cast([*words[0], *words[1]]))
        }
        translate(bytes: __m512i, table: [u8; 16]) -> __m512i { _mm512_shuffle_epi8(cast([table; 4]), bytes) }
        in_order(a: __m512i) -> __m512i {
            _mm512_permutexvar_epi32(cast([0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]), a)
        }
        halves(a: __m512i) -> [__m512i; 2] {
            let low = _mm512_cvtepi32_epi16(a);
            let high = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(a));
            [cast(_mm512_cvtph_ps(low)), cast(_mm512_cvtph_ps(high))]
        }
        widen(cells: [&[f16; 8]; 2]) -> __m512i { cast(_mm512_cvtph_ps(cast([*cells[0], *cells[1]]))) }
        narrow(floats: [f32; 8]) -> [f16; 8] { cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats))) }
    }
}
