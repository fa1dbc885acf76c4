//! The constants with which Qwen4 hashes n-grams, as transformers derives them from `config.json`.

use crate::Error;
use crate::safetensors::config::Config;

/// Real models have 16 hashes. The limit bounds what is computed or read before any check of the model.
pub(super) const MAX_HASHES: usize = 1024;

/// A multiplier for each token of an n-gram, the first row of each hash in the table, and the rows of each.
pub(super) fn constants(config: &Config) -> Result<[Vec<u64>; 3], Error> {
    let fields = &config.fields;
    let length = usize::from(fields.required::<u16>("ngram_size")?);
    let hashes = length.saturating_sub(1) * usize::from(fields.required::<u16>("heads_per_ngram")?);
    if !(1..=MAX_HASHES).contains(&hashes) {
        let why = format!("with ngram_size it gives {hashes} hashes, and not 1 to {MAX_HASHES}");
        return Err(fields.wrong("heads_per_ngram", why));
    }

    // Each is odd, and its product with any token's id fits 63 bits.
    let bound = i64::MAX as u64 / u64::from(fields.required::<u32>("vocab_size")?.max(1)) / 2;
    let seed = fields.required::<i64>("seed")? as u64;
    let multipliers = (0..length as u64).map(|index| 2 * (split_mix(seed, index + 2) % bound) + 1).collect();

    let least = u64::from(fields.required::<u32>("ngram_vocab_size_base")?.max(2));
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    let sizes: Vec<u64> = (least..).filter(is_prime).take(hashes).collect();
    let offsets = (0..hashes).map(|hash| sizes[..hash].iter().sum()).collect();
    Ok([multipliers, offsets, sizes])
}

/// What the generator SplitMix64 gives at step `step`, counted from 1.
fn split_mix(seed: u64, step: u64) -> u64 {
    let mut state = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}
