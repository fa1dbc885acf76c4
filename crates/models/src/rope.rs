//! RoPE's frequencies, with their scalings. They come from `libm`, so that every machine has the same bits.

use std::f64::consts::TAU;

use outcore_ops::{Pairing, QueryGain, Rope};

use crate::Error;
use crate::source::{ANY, Source};

/// The tensor that divides each frequency, as Llama 3 scales them.
const DIVISORS: &str = "rope_freqs";
/// A divisor this large stands for a pair that does not turn.
const STILL: f32 = 1e20;

/// Which of a model's settings a RoPE takes.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub width_key: &'static str,
    pub base_key: &'static str,
    pub is_scaled: bool,
}

impl Choice {
    pub const USUAL: Self = Self { width_key: "rope.dimension_count", base_key: "rope.freq_base", is_scaled: true };
    const LOCAL: Self =
        Self { width_key: "rope.dimension_count_swa", base_key: "rope.freq_base_swa", is_scaled: false };
}

/// The RoPE for heads of `size`. The `local` layers of a model have settings of their own, and no scaling.
pub(crate) fn load(model: &Source<'_>, pairing: Pairing, size: usize, local: bool) -> Result<Rope, Error> {
    load_as(model, pairing, size, if local { Choice::LOCAL } else { Choice::USUAL })
}

pub(crate) fn load_as(model: &Source<'_>, pairing: Pairing, size: usize, choice: Choice) -> Result<Rope, Error> {
    let Choice { width_key, base_key, is_scaled } = choice;
    let model = &model.whole();
    let turned = model.optional_count(width_key, ANY)?.unwrap_or(size);
    if turned > size || !turned.is_multiple_of(16) {
        return Err(Error::Unsupported(format!("RoPE over {turned} of a head's {size} values")));
    }
    let pairs = turned / 2;
    let base = f64::from(model.optional_factor(base_key)?.unwrap_or(10_000.0));
    let divisors = if model.has(DIVISORS) && is_scaled { model.read(DIVISORS, pairs)? } else { vec![1.0; pairs] };
    let scaling = if is_scaled { Scaling::load(model, base, pairs)? } else { Scaling::Linear { factor: 1.0 } };
    let frequency = |(pair, divisor): (usize, &f32)| {
        let frequency = libm::pow(base, -(pair as f64) / pairs as f64) / f64::from(*divisor) * scaling.multiplier(pair);
        if *divisor > STILL { 0.0 } else { frequency as f32 }
    };
    let frequencies: Vec<f32> = divisors.iter().enumerate().map(frequency).collect();
    let magnitude = scaling.magnitude(model)? * model.optional_factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    if let Some(wrong) = frequencies.iter().chain([&magnitude]).find(|value| !value.is_finite() || **value < 0.0) {
        return Err(Error::Inconsistent(format!("the RoPE settings give a frequency or magnitude of {wrong}")));
    }
    Ok(Rope { pairing, frequencies, magnitude, lag: 0, query_gain: None })
}

/// For a layer without positions: the least RoPE, in which nothing turns.
pub(crate) fn still(pairing: Pairing) -> Rope {
    Rope { pairing, frequencies: vec![0.0; 8], magnitude: 1.0, lag: 0, query_gain: None }
}

/// Mistral's RoPE. Its queries grow with each multiple of the original context, in place of YaRN's magnitude.
pub(crate) fn with_temperature(model: &Source<'_>, pairing: Pairing, size: usize) -> Result<Rope, Error> {
    let model = &model.whole();
    let mut rope = load(model, pairing, size, false)?;
    if let Some(weight) = model.optional_factor("rope.scaling.yarn_log_multiplier")? {
        let factor = f64::from(model.optional_factor("rope.scaling.factor")?.unwrap_or(1.0));
        rope.magnitude /= yarn_magnitude(factor, weight.into()) as f32;
    }
    if let Some(strength) = model.optional_factor("attention.temperature_scale")? {
        if rope.width() < size {
            return Err(Error::Unsupported("an attention temperature, and RoPE over only part of a head".into()));
        }
        let period = model.count("rope.scaling.original_context_length", ANY)?;
        rope.query_gain = Some(QueryGain { strength, period });
    }
    Ok(rope)
}

/// DeepSeek's RoPE, and what multiplies the scores. Its YaRN raises whole scores in place of their rotary part.
pub(crate) fn with_score_gain(model: &Source<'_>, pairing: Pairing, size: usize) -> Result<(Rope, f32), Error> {
    let model = &model.whole();
    let rope = load(model, pairing, size, false)?;
    let Some(slope) = model.optional_factor("rope.scaling.yarn_log_multiplier")? else { return Ok((rope, 1.0)) };
    let factor = match model.file.settings().string(&model.key("rope.scaling.type"))? {
        Some("none") => 1.0,
        _ => model.optional_factor("rope.scaling.factor")?.unwrap_or(1.0),
    };
    let magnitude = model.optional_factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
    let gain = yarn_magnitude(factor.into(), 10.0 * f64::from(slope));
    Ok((Rope { magnitude, ..rope }, (gain * gain) as f32))
}

fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * libm::log(factor.max(1.0))
}

enum Scaling {
    /// Every pair turns `factor` times more slowly.
    Linear { factor: f64 },
    /// Pairs up to `kept` keep their speed, those from `slowed` on are as in `Linear`, and those between are blended.
    Yarn { factor: f64, kept: f64, slowed: f64 },
}

impl Scaling {
    fn load(model: &Source<'_>, base: f64, pairs: usize) -> Result<Self, Error> {
        let factor = model.optional_factor("rope.scaling.factor")?.or(model.optional_factor("rope.scale_linear")?);
        let factor = f64::from(factor.unwrap_or(1.0));
        match model.file.settings().string(&model.key("rope.scaling.type"))? {
            Some("none") => Ok(Self::Linear { factor: 1.0 }),
            Some("linear") | None => Ok(Self::Linear { factor }),
            Some("yarn") => {
                let original = model.optional_count("rope.scaling.original_context_length", ANY)?;
                let context = original.map_or_else(|| model.count("context_length", ANY), Ok)? as f64;
                // The pair, as a fraction, that turns so many times within the original context.
                let pair_with = |key: &str, turns: f32| -> Result<f64, Error> {
                    let turns = f64::from(model.optional_factor(key)?.unwrap_or(turns));
                    Ok(pairs as f64 * libm::log(context / (turns * TAU)) / libm::log(base))
                };
                let kept = pair_with("rope.scaling.yarn_beta_fast", 32.0)?;
                let slowed = pair_with("rope.scaling.yarn_beta_slow", 1.0)?;
                // The first files of gpt-oss lack this flag.
                let whole = model.file.settings().flag(&model.key("rope.scaling.yarn_truncate"))?;
                let (kept, slowed) = match whole.unwrap_or(model.architecture != "gpt-oss") {
                    true => (kept.floor(), slowed.ceil()),
                    false => (kept, slowed),
                };
                Ok(Self::Yarn { factor, kept: kept.max(0.0), slowed: slowed.min((2 * pairs - 1) as f64) })
            }
            Some(other) => Err(Error::Unsupported(format!("the RoPE scaling {other:?}"))),
        }
    }

    fn multiplier(&self, pair: usize) -> f64 {
        match *self {
            Self::Linear { factor } => 1.0 / factor,
            Self::Yarn { factor, kept, slowed } => {
                let share = ((pair as f64 - kept) / (slowed - kept).max(0.001)).clamp(0.0, 1.0);
                1.0 - share + share / factor
            }
        }
    }

    fn magnitude(&self, model: &Source<'_>) -> Result<f32, Error> {
        let Self::Yarn { factor, .. } = *self else { return Ok(1.0) };
        // llama.cpp ignores this key, which has several meanings. Laguna's is the magnitude, unless it is llama.cpp's
        // neutral 1.
        let is_laguna = model.architecture == "laguna";
        let own = if is_laguna { model.optional_factor("rope.scaling.yarn_attn_factor")? } else { None };
        Ok(own.filter(|&own| own != 1.0).unwrap_or(yarn_magnitude(factor, 1.0) as f32))
    }
}
