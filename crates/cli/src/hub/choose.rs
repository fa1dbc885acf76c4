//! Which of a repository's files make up the model. The cache and the hub are both read through this.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::input;

const DEFAULT_QUANT: &str = "Q4_K_M";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL: [&str; 3] = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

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
    if quant.is_some() || !(has(SINGLE) || has(INDEX)) {
        let shards = gguf(files, quant)?;
        shards.iter().try_for_each(|shard| fetch(shard))?;
        return Ok(snapshot.join(&shards[0]));
    }
    REQUIRED.into_iter().chain(OPTIONAL.into_iter().filter(|name| has(name))).try_for_each(&mut fetch)?;
    if has(INDEX) {
        fetch(INDEX)?;
        let index: Index = input::json(&snapshot.join(INDEX), "delete it, so that it is downloaded again")?;
        index.weight_map.values().collect::<BTreeSet<_>>().into_iter().try_for_each(|shard| fetch(shard))?;
    } else {
        fetch(SINGLE)?;
    }
    Ok(snapshot.into())
}

/// The file, or the shards in order, of the GGUF model that `quant` picks.
fn gguf(files: &[String], quant: Option<&str>) -> Result<Vec<String>> {
    let models: BTreeMap<&str, Vec<String>> = files.iter().filter_map(|file| gguf_model(file)).collect();
    let wanted = quant.unwrap_or(DEFAULT_QUANT);
    let is_wanted = |stem: &str| {
        let (stem, wanted) = (stem.to_uppercase(), wanted.to_uppercase());
        stem.match_indices(&wanted).any(|(at, _)| {
            !stem[..at].ends_with(char::is_alphanumeric)
                && !stem[at + wanted.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
        })
    };
    let only = models.iter().next().filter(|_| quant.is_none() && models.len() == 1);
    // The shortest name is the plain one, beside variants such as UD-Q4_K_M.
    match models.iter().filter(|(stem, _)| is_wanted(stem)).min_by_key(|(stem, _)| stem.len()).or(only) {
        Some((_, shards)) => Ok(shards.clone()),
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
    let stem = file.strip_suffix(".gguf").filter(|stem| !stem.contains("mmproj"))?;
    let sharded = stem.rsplit_once("-of-").and_then(|(start, count)| {
        let count = count.parse::<u16>().ok().filter(|&count| count > 0)?;
        let stem = start.rsplit_once('-')?.0;
        Some((stem, (1..=count).map(|shard| format!("{stem}-{shard:05}-of-{count:05}.gguf")).collect()))
    });
    sharded.or(Some((stem, vec![file.into()])))
}

#[cfg(test)]
mod tests {
    use super::gguf;

    #[test]
    fn a_quant_picks_one_model_with_all_its_shards() {
        let files = [
            "m-BF16.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m-Q6_K_L.gguf",
            "mmproj-F16.gguf",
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
