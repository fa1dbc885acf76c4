//! Functions that GPUs round in their own ways, built from those that they do not. `math.glsl` mirrors this file.

use half::f16;

/// 2^-60. GPUs may flush subnormals, so anything smaller than this becomes zero before it can matter.
pub const TINY: f32 = f32::from_bits((127 - 60) << 23);
/// Adding this, 1.5 * 2^23, leaves the nearest integer in a small float's low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// Stands for minus infinity, and can still be subtracted from.
pub const LOWEST: f32 = -1.0e38;

/// Makes tiny values, and negative zero, zero.
#[inline]
pub fn settle(x: f32) -> f32 {
    if x.abs() < TINY { 0.0 } else { x }
}

/// Rounds to 11 significant bits, so that a product with an f16 or a bf16 is exact.
#[inline]
pub fn round11(x: f32) -> f32 {
    f32::from_bits(settle(x).to_bits().wrapping_add(0x1000) & !0x1fff)
}

/// The nearest finite f16.
#[inline]
pub fn to_half(x: f32) -> f16 {
    f16::from_f32(x.clamp(-65504.0, 65504.0))
}

/// `e^x` for `x` up to 80, and 0 below -40.
#[inline]
pub fn exp(x: f32) -> f32 {
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = (x - n * (355.0 / 512.0)) + n * 2.121_944_4e-4; // ln 2 in two parts, the first with few bits
    let series =
        [8.333_334e-3, 4.166_666_8e-2, 0.166_666_67, 0.5, 1.0, 1.0].iter().fold(1.388_888_9e-3, |p, c| p * r + c);
    if x >= -40.0 { f32::from_bits(series.to_bits().wrapping_add(shifted.to_bits() << 23)) } else { 0.0 }
}

/// `1 / x` for positive `x`, by Newton's method.
#[inline]
pub fn reciprocal(x: f32) -> f32 {
    (0..3).fold(f32::from_bits(0x7ef3_11c7_u32.wrapping_sub(x.to_bits())), |y, _| y * (2.0 - x * y))
}

/// `1 / sqrt(x)` for positive `x`, by Newton's method.
#[inline]
pub fn reciprocal_root(x: f32) -> f32 {
    (0..3).fold(f32::from_bits(0x5f37_5a86_u32.wrapping_sub(x.to_bits() >> 1)), |y, _| y * (1.5 - 0.5 * x * y * y))
}

#[inline]
pub fn sigmoid(x: f32) -> f32 {
    reciprocal(1.0 + exp(if x < -40.0 { 40.0 } else { -x }))
}

#[inline]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// In its form with tanh, which is a sigmoid of twice the argument.
#[inline]
pub fn gelu(x: f32) -> f32 {
    x * sigmoid(x * (1.595_769 + 0.071_354_814 * (x * x)))
}

/// `ln(1 + e^x)`, by the series of artanh.
#[inline]
pub fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let z = small * reciprocal(2.0 + small);
    let terms = [0.181_818_19, 0.222_222_22, 0.285_714_3, 0.4, 0.666_666_7, 2.0];
    (if x > 0.0 { x } else { 0.0 }) + z * terms.iter().fold(0.153_846_16, |p, c| p * (z * z) + c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_within_a_few_roundings() {
        let close = |found: f32, exact: f64| assert!((f64::from(found) - exact).abs() <= 5e-7 * exact.abs(), "{exact}");
        for step in -4000..4000 {
            let x = step as f32 / 100.0;
            let positive = x.exp();
            close(exp(x), f64::from(x).exp());
            close(silu(x), f64::from(x) / (1.0 + f64::from(-x).exp()));
            close(softplus(x), f64::from(x).exp().ln_1p());
            let cubic = f64::from(x) + 0.044715 * f64::from(x).powi(3);
            let exact = 0.5 * f64::from(x) * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * cubic).tanh());
            assert!((f64::from(gelu(x)) - exact).abs() <= 5e-7 * exact.abs().max(1.0), "{x}");
            close(reciprocal(positive), f64::from(positive).recip());
            close(reciprocal_root(positive), f64::from(positive).sqrt().recip());
        }
        assert_eq!([exp(0.0), exp(-40.1), exp(LOWEST)], [1.0, 0.0, 0.0]);
    }
}
