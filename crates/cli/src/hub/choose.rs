//! Which of a repository's files make up the model. The cache and the hub are both read through this.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::input;

const DEFAULT_QUANT: &str = "Q4_K_M";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER: &str = "tokenizer.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// How the names of block types start.
const TYPE_STARTS: [&str; 7] = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Has `fetch` put in `snapshot` those of `files` that the model needs, and gives the path to open.
///
/// The weights come last, so that a model which has them all has its optional files too.
pub fn gather(
    snapshot: &Path,
    files: &[String],
    quant: Option<&str>,
    mut fetch: impl FnMut(&str) -> Result<()>,
) -> Result<PathBuf> {
    let has = |name: &str| files.iter().any(|file| file == name);
    if quant.is_some() || !files.iter().any(|file| marks_safetensors(file)) {
        let shards = gguf(files, quant)?;
        shards.iter().try_for_each(|shard| fetch(shard))?;
        return Ok(snapshot.join(&shards[0]));
    }
    let tokenizer = if has(SENTENCEPIECE) && !has(TOKENIZER) { SENTENCEPIECE } else { TOKENIZER };
    ["config.json", tokenizer]
        .into_iter()
        .chain(OPTIONAL.into_iter().filter(|name| has(name)))
        .try_for_each(&mut fetch)?;
    if has(INDEX) {
        fetch(INDEX)?;
        let index: Index = input::json(&snapshot.join(INDEX), "delete it, so that it is downloaded again")?;
        index.weight_map.values().collect::<BTreeSet<_>>().into_iter().try_for_each(|shard| fetch(shard))?;
    } else {
        fetch(SINGLE)?;
    }
    Ok(snapshot.into())
}

pub fn marks_safetensors(file: &str) -> bool {
    [SINGLE, INDEX].contains(&file)
}

/// Each GGUF model among `files` by its stem, with its file or all of its shards in order.
pub type GgufModels<'a> = BTreeMap<&'a str, Vec<String>>;

pub fn gguf_models<'a>(files: impl IntoIterator<Item = &'a String>) -> GgufModels<'a> {
    files.into_iter().filter_map(|file| gguf_model(file)).collect()
}

/// The stem of the model that `quant` names.
pub fn pick<'a>(models: &GgufModels<'a>, quant: &str) -> Option<&'a str> {
    let is_wanted = |stem: &&str| {
        let (stem, wanted) = (stem.to_uppercase(), quant.to_uppercase());
        stem.match_indices(&wanted).any(|(at, _)| {
            !stem[..at].ends_with(char::is_alphanumeric)
                && !stem[at + wanted.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
        })
    };
    // The shortest name is the plain one, beside variants such as UD-Q4_K_M.
    models.keys().copied().filter(is_wanted).min_by_key(|stem| stem.len())
}

/// What to put after the colon to [`pick`] `stem`: its name from the block type on, or as much more as it takes.
pub fn quant_of<'a>(models: &GgufModels, stem: &'a str) -> &'a str {
    let name = stem.rsplit('/').next().unwrap_or(stem);
    let endings = || name.rmatch_indices(['-', '.']).map(|(at, _)| &name[at + 1..]).chain([name]);
    let is_type = |ending: &&str| {
        let start = ending.split_once(|digit: char| digit.is_ascii_digit()).map(|(start, _)| start.to_uppercase());
        start.is_some_and(|start| TYPE_STARTS.contains(&start.trim_start_matches("UD-")))
    };
    let shortest = endings().rfind(is_type).map_or(0, str::len);
    endings().find(|ending| ending.len() >= shortest && pick(models, ending) == Some(stem)).unwrap_or(name)
}

/// The file, or the shards in order, of the GGUF model that `quant` picks.
fn gguf(files: &[String], quant: Option<&str>) -> Result<Vec<String>> {
    let models = gguf_models(files);
    let wanted = quant.unwrap_or(DEFAULT_QUANT);
    let only = models.keys().next().copied().filter(|_| quant.is_none() && models.len() == 1);
    match pick(&models, wanted).or(only) {
        Some(stem) => Ok(models[stem].clone()),
        None if !models.is_empty() => {
            let stems: Vec<&str> = models.into_keys().collect();
            bail!("the repository has no {wanted} file\n  put after a colon the type of one of {}", stems.join(", "))
        }
        None if quant.is_some() => bail!("the repository has no GGUF files\n  leave out :{wanted}"),
        None => bail!("the repository has neither {SINGLE} nor GGUF files\n  name a repository that has"),
    }
}

/// The name, less its ending, and all the files of the language model that `file` belongs to.
fn gguf_model(file: &str) -> Option<(&str, Vec<String>)> {
    let name = file.rsplit('/').next()?.to_lowercase();
    // A vision projector and a multi-token block come in files of their own, which are named like the model's.
    let stem = file.strip_suffix(".gguf").filter(|_| !name.contains("mmproj") && !name.starts_with("mtp-"))?;
    let sharded = stem.rsplit_once("-of-").and_then(|(start, count)| {
        let count = count.parse::<u16>().ok().filter(|&count| count > 0)?;
        let stem = start.rsplit_once('-')?.0;
        Some((stem, (1..=count).map(|shard| format!("{stem}-{shard:05}-of-{count:05}.gguf")).collect()))
    });
    sharded.or(Some((stem, vec![file.into()])))
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{gguf, gguf_models, pick, quant_of};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_listed_quant_picks_its_model(
            files in btree_set(r"(Qwen3.5|é)[-.](UD-|i1-)?(Q4_K|Q4_K_M|iq2_s|BF16|F16|x)(-qat)?\.gguf", 1..8),
        ) {
            let models = gguf_models(&files);
            for &stem in models.keys() {
                prop_assert_eq!(pick(&models, quant_of(&models, stem)), Some(stem));
            }
        }
    }

    #[test]
    fn a_quant_is_listed_from_its_type_on() {
        let files = ["a-UD-Q4_K_XL", "Qwen3.5-4B.IQ2_S", "b-q4_0-qat", "x/c-MXFP4", "d-small"]
            .map(|stem| format!("{stem}.gguf"));
        let models = gguf_models(&files);
        let quants: Vec<&str> = models.keys().map(|stem| quant_of(&models, stem)).collect();
        assert_eq!(quants, ["IQ2_S", "UD-Q4_K_XL", "q4_0-qat", "small", "MXFP4"]);
    }

    #[test]
    fn a_quant_picks_one_model_with_all_its_shards() {
        let files = [
            "m-BF16.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m-Q6_K_L.gguf",
            "mmproj-F16.gguf",
            "m-MMProj-F16.gguf",
            "mtp-m-F16.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
        ]
        .map(String::from);
        let pick = |quant| gguf(&files, quant).ok().map(|shards| shards.join(" "));
        assert_eq!(pick(None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(pick(Some("ud-q4_k_m")).unwrap(), "m-UD-Q4_K_M.gguf");
        assert_eq!(pick(Some("Q8_0")).unwrap(), "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf");
        assert_eq!([pick(Some("F16")), pick(Some("Q6_K"))], [None, None]);
        assert_eq!(gguf(&files[..1], None).unwrap(), ["m-BF16.gguf"]);
    }
}
