//! Which of a repository's files make up the model that a name means. The cache and the hub are both read through this.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use outcore_formats::drafters_alone;
use serde::Deserialize;

use crate::Name;
use crate::quants::Quants;

const DEFAULT_QUANT: &str = "Q4_K_M";
pub const CONFIG: &str = "config.json";
const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER: &str = "tokenizer.json";
/// The forms of a vocabulary, of which loading reads the first that a folder has.
const VOCABULARIES: [&str; 3] = [TOKENIZER, "tiktoken.model", "tokenizer.model"];
/// The other files that loading reads from a folder.
const OPTIONAL: [&str; 7] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
];

/// What a name is to stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Model,
    /// If the model has to be downloaded, so is its drafter.
    ModelAndDrafter,
    /// A model, or a drafter where the repository has nothing else.
    Drafter,
}

/// One model's files, by their paths in the repository.
#[derive(Default)]
pub struct Chosen {
    /// A folder's settings and tokenizer. A GGUF has none.
    pub required: Vec<String>,
    /// The folder's other small files, as far as the repository has them.
    pub optional: Vec<String>,
    pub weights: Vec<String>,
    /// The GGUF's own label, if the name that chose it says less than that.
    pub stand_in: Option<String>,
}

impl Chosen {
    /// The file or folder to open, once `folder` has the files.
    pub fn path_in(&self, folder: &Path) -> PathBuf {
        if self.required.is_empty() { folder.join(&self.weights[0]) } else { folder.into() }
    }

    /// Says which GGUF it is, where `name` does not.
    pub fn note(&self, name: &Name) -> Option<String> {
        self.stand_in.as_ref().map(|label| format!("{name} is taken to be {}:{}", name.id(), label.escape_debug()))
    }
}

/// Chooses among `files`. Of two forms of one GGUF it takes one that `snapshot` has. `fetch` gives a path at which
/// a small file can be read.
pub fn choose(
    name: &Name,
    wanted: Wanted,
    files: &[String],
    snapshot: &Path,
    fetch: impl Fn(&str) -> Result<PathBuf>,
) -> Result<Chosen> {
    if name.quant.is_none() && files.iter().any(|file| marks_safetensors(file)) {
        return safetensors(wanted, files, fetch);
    }
    let quants = Quants::new(name.repo, files);
    let quant = name.quant.unwrap_or(DEFAULT_QUANT);
    let only = quants.models().next().filter(|_| name.quant.is_none() && quants.models().count() == 1);
    let drafters = if wanted == Wanted::Drafter { drafters_alone(files) } else { Vec::new() };
    let mut drafters = drafters.iter().filter_map(|paths| quants.with_file(&paths[0]));
    let drafter = drafters.find(|gguf| name.quant.is_none_or(|quant| gguf.has_in_name(quant)));
    let Some(gguf) = quants.pick(quant)?.or(only).or(drafter) else {
        match quants.names(quants.listed()) {
            names if !names.is_empty() => {
                bail!("the repository has no {quant} model\n  put after a colon one of {names}")
            }
            _ if quants.drafters().next().is_some() => bail!(
                "the repository has drafters, and no model\n  to take a drafter, put after a colon one of {}",
                quants.names(quants.drafters())
            ),
            _ if name.quant.is_some() => bail!("the repository has no GGUF files of a model\n  leave out :{quant}"),
            _ => bail!("the repository has neither {SINGLE} nor a GGUF model\n  name a repository that has"),
        }
    };
    let is_cached = |form: &&Vec<String>| form.iter().all(|file| snapshot.join(file).exists());
    let weights = gguf.forms.iter().find(is_cached).unwrap_or(&gguf.forms[0]).clone();
    let stand_in = (!gguf.is_spelled_by(quant)).then(|| gguf.label.clone());
    Ok(Chosen { weights, stand_in, ..Chosen::default() })
}

pub fn marks_safetensors(file: &str) -> bool {
    [SINGLE, INDEX].contains(&file)
}

fn safetensors(wanted: Wanted, files: &[String], fetch: impl Fn(&str) -> Result<PathBuf>) -> Result<Chosen> {
    let has = |name: &str| files.iter().any(|file| file == name);
    // A drafter may leave its vocabulary to its model.
    let tokenizer =
        VOCABULARIES.into_iter().find(|name| has(name)).or((wanted != Wanted::Drafter).then_some(TOKENIZER));
    let mut required: Vec<String> = [CONFIG].into_iter().chain(tokenizer).map(String::from).collect();
    let optional = OPTIONAL.into_iter().filter(|name| has(name)).map(String::from).collect();
    // As in loading, a single file wins over an index, which may be left from another layout.
    let weights = if has(SINGLE) {
        vec![SINGLE.into()]
    } else {
        required.push(INDEX.into());
        shards(&fetch(INDEX)?)?
    };
    Ok(Chosen { required, optional, weights, stand_in: None })
}

fn shards(index: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let read = || Ok(serde_json::from_str::<Index>(fs::read_to_string(index)?.trim_start_matches('\u{feff}'))?);
    let index = read().map_err(|error: anyhow::Error| {
        anyhow!("the repository's {INDEX} is not valid: {error}\n  use another repository of this model")
    })?;
    Ok(index.weight_map.into_values().collect::<BTreeSet<_>>().into_iter().collect())
}
