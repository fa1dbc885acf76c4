//! A folder as transformers saves it, seen as the GGUF file that it would convert to.

mod config;
mod families;
mod fields;
mod header;
mod names;
mod peft;
mod rope;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::disk::Shard;
use crate::model_file::Contents;
use config::{Config, MAX_LAYERS};
use names::Layout;
pub(crate) use peft::open as open_adapter;

/// The limit that the safetensors format sets for a header. Settings and indexes are far smaller.
const MAX_JSON_BYTES: u64 = 100_000_000;
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) fn open(folder: &Path) -> Result<Contents, Error> {
    if !folder.join(CONFIG).try_exists().map_err(Error::read(folder))? {
        if folder.join(peft::CONFIG).exists() {
            let way_out = "name the model that it was trained on, and give this folder as its adapter";
            return Err(Error::refused(folder, "this folder holds an adapter, and not a model", way_out));
        }
        let way_out = "name a folder with config.json and safetensors files; for GGUF, name the file itself";
        return Err(Error::refused(folder, "this folder has no config.json", way_out));
    }
    let mut config = Config::read(&folder.join(CONFIG))?;
    let shards = open_shards(folder)?;
    let mut entries = Vec::new();
    for (index, shard) in shards.iter().enumerate() {
        entries.extend(header::read(shard, index, names::is_wanted)?);
    }
    let entries = header::join_planes(folder, entries)?;
    let last_draft = entries.iter().filter_map(|entry| names::draft_layer(&entry.name)).max();
    config.draft_layers = last_draft.map_or(0, |last| last.min(MAX_LAYERS) + 1);
    let mut settings = config.settings()?;
    let mut tensors = tensors::convert(folder, &Layout::new(config.family, &settings), config.tied, &entries)?;
    tensors.extend(rope::convert(&config, &mut settings)?);
    Ok(Contents { shards, settings, tensors })
}

fn open_shards(folder: &Path) -> Result<Vec<Shard>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let (weights, index) = (folder.join(WEIGHTS), folder.join(INDEX));
    if weights.exists() {
        return Ok(vec![Shard::open(&weights)?]);
    }
    if !index.exists() {
        let cause = format!("this folder has neither {WEIGHTS} nor {INDEX}");
        return Err(Error::refused(folder, cause, "download the model's safetensors files, or a GGUF file of it"));
    }
    let names: BTreeSet<String> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    let open = |name: &String| {
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(Error::damaged(&index, format!("the shard {name:?} is not a file of this folder")));
        }
        Shard::open_part(&folder.join(name))
    };
    names.iter().map(open).collect()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let shard = Shard::open(path)?;
    json_at(&shard, 0, shard.len())
}

fn json_at<T: DeserializeOwned>(shard: &Shard, offset: u64, len: u64) -> Result<T, Error> {
    if len > MAX_JSON_BYTES {
        return Err(Error::damaged(
            &shard.path,
            format!("its JSON takes {len} bytes, and the limit is {MAX_JSON_BYTES}"),
        ));
    }
    let mut bytes = vec![0; len as usize];
    shard.read_at(offset, &mut bytes)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text).map_err(|error| Error::damaged(&shard.path, format!("its JSON is not valid: {error}")))
}
