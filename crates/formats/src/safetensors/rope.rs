//! From transformers' RoPE parameters to GGUF's keys, or to its tensor of divisors.

use std::f64::consts::TAU;

use serde_json::{Map, json};

use super::config::{Config, Fields, USE_ANOTHER};
use crate::tensor::Source;
use crate::{BlockType, Error, Settings, Tensor};

pub(super) fn convert(config: &Config, settings: &mut Settings) -> Result<Option<Tensor>, Error> {
    let rope = parameters(&config.fields)?;
    rope.expect("partial_rotary_factor", json!(1))?;
    let base: f64 = rope.optional("rope_theta")?.unwrap_or(10_000.0);
    config.set(settings, "rope.freq_base", base as f32);

    let kind: Option<String> = rope.optional("rope_type")?.or(rope.optional("type")?);
    match kind.as_deref().unwrap_or("default") {
        "default" => {}
        "linear" => {
            config.set(settings, "rope.scaling.type", "linear");
            config.set(settings, "rope.scaling.factor", rope.required::<f32>("factor")?);
        }
        "yarn" => yarn(config, &rope, settings)?,
        "llama3" => return llama3(config, &rope, base).map(Some),
        other => {
            let cause = format!("the RoPE scaling is {other:?}, and outcore supports linear, llama3 and yarn");
            return Err(Error::refused(&rope.path, cause, USE_ANOTHER));
        }
    }
    Ok(None)
}

/// Version 5 of transformers keeps all in `rope_parameters`. Version 4 has `rope_scaling`, and the rest beside it.
fn parameters(fields: &Fields) -> Result<Fields, Error> {
    let mut map = Map::new();
    for name in ["rope_theta", "partial_rotary_factor", "original_max_position_embeddings"] {
        map.extend(fields.optional(name)?.map(|value| (name.into(), value)));
    }
    map.extend(fields.optional::<Map<_, _>>("rope_parameters")?.unwrap_or_default());
    // Model cards tell people to add `rope_scaling` by hand, so it wins.
    if let Some(scaling) = fields.optional::<Map<_, _>>("rope_scaling")? {
        map.remove("rope_type");
        map.extend(scaling);
    }
    Ok(Fields { path: fields.path.clone(), map })
}

fn original_context(config: &Config, rope: &Fields) -> Result<u32, Error> {
    match rope.optional("original_max_position_embeddings")? {
        Some(positions) => Ok(positions),
        None => config.fields.required("max_position_embeddings"),
    }
}

fn yarn(config: &Config, rope: &Fields, settings: &mut Settings) -> Result<(), Error> {
    rope.expect("truncate", json!(true))?;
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
    if let Some(wanted) = rope.optional::<f64>("attention_factor")?.or(ratio) {
        config.set(settings, "rope.scaling.attn_factor", (wanted / magnitude(1.0)) as f32);
    }
    Ok(())
}

/// Pairs that turn seldom within the original context are slowed by the factor, fast ones are kept, and those between
/// are blended. GGUF stores what each frequency is divided by.
fn llama3(config: &Config, rope: &Fields, base: f64) -> Result<Tensor, Error> {
    let factor: f64 = rope.required("factor")?;
    let (slow, fast): (f64, f64) = (rope.required("low_freq_factor")?, rope.required("high_freq_factor")?);
    let context = f64::from(original_context(config, rope)?);
    let pairs = config.head_size / 2;
    let divisors = (0..pairs).map(|pair| {
        let turns = context * libm::pow(base, -f64::from(pair) / f64::from(pairs)) / TAU;
        let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    });
    Ok(Tensor {
        name: "rope_freqs.weight".into(),
        kind: BlockType::F32,
        columns: pairs as usize,
        rows: 1,
        stack: 1,
        source: Source::Computed(divisors.flat_map(f32::to_le_bytes).collect()),
    })
}
