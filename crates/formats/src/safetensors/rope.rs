//! Converts transformers' RoPE parameters to GGUF's keys, or to its tensor of divisors.

use std::f64::consts::TAU;

use serde_json::{Map, json};

use super::config::{Config, USE_ANOTHER};
use super::fields::Fields;
use crate::source::Source;
use crate::{BlockType, Error, JsonKeys, KeyPatterns, Settings, Tensor};

/// The divisor with which GGUF stops a pair from rotating.
const UNROTATED: f32 = 1e30;

/// Every parameter of RoPE counts, but for those of images, those that another kind of scaling would read, and
/// `attn_factor` and `finetuned`, which transformers does not.
pub(super) const KEYS: JsonKeys = JsonKeys {
    significant: KeyPatterns::ALL,
    harmless: KeyPatterns(
        "mrope_* factor original_max_position_embeddings beta_fast beta_slow truncate low_freq_factor high_freq_factor
         attn_factor finetuned",
    ),
};

pub(super) fn convert(config: &Config, settings: &mut Settings) -> Result<Option<Tensor>, Error> {
    let rope = parameters(&config.fields)?;
    config.family.rope_fields.iter().for_each(|name| rope.read.note(name));
    let divisors = convert_parameters(config, &rope, settings)?;
    rope.refuse_unread(KEYS)?;
    // Only some families have a second RoPE.
    let by_kind = config.fields.object("rope_parameters")?;
    if let Some(global) = by_kind.optional("full_attention")?
        && settings.get(&format!("{}.rope.freq_base_swa", config.family.architecture)).is_none()
    {
        by_kind.expect("sliding_attention", global)?;
    }
    Ok(divisors)
}

fn convert_parameters(config: &Config, rope: &Fields, settings: &mut Settings) -> Result<Option<Tensor>, Error> {
    let base: f64 = rope.optional("rope_theta")?.unwrap_or(10_000.0);
    config.set(settings, "rope.freq_base", base as f32);

    let kind: Option<String> = rope.optional("rope_type")?.or(rope.optional("type")?);
    let kind = kind.as_deref().unwrap_or("default");
    // Where the layers differ, this is the size for the global ones.
    let head_size = settings.architecture_count("rope.dimension_count")?.unwrap_or(0);
    let share: f64 = rope.optional("partial_rotary_factor")?.unwrap_or(1.0);
    let rotated = (head_size as f64 * share.min(1.0)) as usize;
    let mut pairs = head_size / 2;
    if config.family.partial_rope && kind != "proportional" {
        config.set(settings, "rope.dimension_count", rotated as u32);
        pairs = rotated / 2;
    } else if kind != "proportional" {
        rope.expect("partial_rotary_factor", json!(1))?;
    }
    if pairs == 0 {
        return Err(rope.wrong("partial_rotary_factor", format!("{share} leaves nothing to turn")));
    }
    match kind {
        // The dynamic kind changes nothing within the model's own context, and GGUF has no key for it.
        "default" | "dynamic" => {}
        "proportional" => {
            rope.expect("factor", json!(1))?;
            return Ok(Some(divisors((0..pairs).map(|pair| if pair < rotated / 2 { 1.0 } else { UNROTATED }))));
        }
        "linear" => {
            config.set(settings, "rope.scaling.type", "linear");
            config.set(settings, "rope.scaling.factor", rope.required::<f32>("factor")?);
        }
        "yarn" => yarn(config, rope, settings)?,
        "llama3" => return llama3(config, rope, base, pairs).map(Some),
        other => {
            let cause = format!(
                "the RoPE scaling is {other:?}, and outcore supports dynamic, linear, llama3, proportional and yarn"
            );
            return Err(Error::refused(&rope.path, cause, USE_ANOTHER));
        }
    }
    Ok(None)
}

/// Version 5 of transformers keeps all in `rope_parameters`. Version 4 has `rope_scaling`, and the rest beside it.
/// Where the kinds of layer differ, these are for the global ones.
pub(super) fn parameters(fields: &Fields) -> Result<Fields, Error> {
    let mut map = Map::new();
    for name in ["rope_theta", "partial_rotary_factor", "original_max_position_embeddings"] {
        map.extend(fields.optional(name)?.map(|value| (name.into(), value)));
    }
    let given = fields.object("rope_parameters")?;
    map.extend(given.optional("full_attention")?.unwrap_or(given.map));
    // Model cards tell people to add `rope_scaling` by hand, so it wins.
    if let Some(scaling) = fields.optional::<Map<_, _>>("rope_scaling")? {
        map.remove("rope_type");
        map.extend(scaling);
    }
    Ok(Fields::new(&fields.path, map))
}

fn original_context(config: &Config, rope: &Fields) -> Result<u32, Error> {
    match rope.optional("original_max_position_embeddings")? {
        Some(positions) => Ok(positions),
        None => config.fields.required("max_position_embeddings"),
    }
}

fn yarn(config: &Config, rope: &Fields, settings: &mut Settings) -> Result<(), Error> {
    if let Some(truncate) = rope.optional::<bool>("truncate")? {
        config.set(settings, "rope.scaling.yarn_truncate", truncate);
    }
    rope.expect("extrapolation_factor", json!(1))?;
    let factor: f64 = rope.required("factor")?;
    config.set(settings, "rope.scaling.type", "yarn");
    config.set(settings, "rope.scaling.factor", factor as f32);
    config.set(settings, "rope.scaling.original_context_length", original_context(config, rope)?);
    for name in ["beta_fast", "beta_slow"] {
        if let Some(turns) = rope.optional::<f32>(name)? {
            config.set(settings, &format!("rope.scaling.yarn_{name}"), turns);
        }
    }
    // transformers' factor replaces the usual magnitude, and GGUF's multiplies it.
    let magnitude = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
    let weights = rope.optional::<f64>("mscale")?.zip(rope.optional::<f64>("mscale_all_dim")?);
    let ratio =
        weights.filter(|(over, under)| over * under != 0.0).map(|(over, under)| magnitude(over) / magnitude(under));
    let wanted = rope.optional::<f64>("attention_factor")?.or(ratio);
    // Where DeepSeek's form of YaRN scales the scores, the usual magnitude is 1.
    let factor = match settings.float("deepseek2.rope.scaling.yarn_log_multiplier")? {
        Some(weight) if weight != 0.0 => Some(wanted.unwrap_or(magnitude(1.0))).filter(|&wanted| wanted != 1.0),
        _ => wanted.map(|wanted| wanted / magnitude(1.0)),
    };
    if let Some(factor) = factor {
        config.set(settings, "rope.scaling.attn_factor", factor as f32);
    }
    Ok(())
}

/// Pairs that rotate seldom within the original context are slowed by the factor, fast ones are kept, and those between
/// are blended. GGUF stores what each frequency is divided by.
fn llama3(config: &Config, rope: &Fields, base: f64, pairs: usize) -> Result<Tensor, Error> {
    let factor: f64 = rope.required("factor")?;
    let slow: f64 = rope.required("low_freq_factor")?;
    let fast: f64 = rope.required("high_freq_factor")?;
    let context = f64::from(original_context(config, rope)?);
    Ok(divisors((0..pairs).map(|pair| {
        let turns = context * libm::pow(base, -(pair as f64) / pairs as f64) / TAU;
        let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    })))
}

fn divisors(values: impl ExactSizeIterator<Item = f32>) -> Tensor {
    Tensor {
        name: "rope_freqs.weight".into(),
        kind: BlockType::F32,
        columns: values.len(),
        rows: 1,
        stack: 1,
        source: Source::Computed(values.flat_map(f32::to_le_bytes).collect()),
    }
}
