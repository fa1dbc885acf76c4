//! A folder as transformers saves it, seen as the GGUF file that it would convert to.

mod config;
mod families;
mod fields;
mod generation;
mod header;
mod names;
mod peft;
mod quantized;
mod rope;
mod tensors;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use regex::bytes::{Captures, Regex};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::disk::Shard;
use crate::model_file::Contents;
use config::{Config, MAX_LAYERS};
use header::Stored;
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
    let config = Config::read(&folder.join(CONFIG))?;
    let (shards, index) = open_shards(folder)?;
    let mut stored = read_entries(&shards, &index)?;
    stored.retain(|tensor| !config.family.unused.matches(names::unwrapped(&tensor.name)));
    convert(folder, config, shards, stored)
}

/// The multi-token block of a folder that is open as `shards`, if GGUF has that only in a file of its own.
pub(crate) fn open_block_apart(folder: &Path, shards: Vec<Shard>) -> Result<Option<Contents>, Error> {
    let config = Config::read(&folder.join(CONFIG))?;
    let Some(choose) = config.family.block_apart else { return Ok(None) };
    let index = if folder.join(WEIGHTS).exists() { Index::default() } else { read_json(&folder.join(INDEX))? };
    choose(read_entries(&shards, &index)?).map(|stored| convert(folder, config, shards, stored)).transpose()
}

fn convert(folder: &Path, mut config: Config, shards: Vec<Shard>, stored: Vec<Stored>) -> Result<Contents, Error> {
    let mut entries = quantized::join(folder, &shards, &config.quantization, &stored)?;
    let plain_names = entries.iter().map(|entry| (config.family.plain_name)(&entry.name));
    let last_mtp_layer = plain_names.filter_map(|name| names::mtp_layer(&name, config.layers)).max();
    config.mtp_layers = last_mtp_layer.map_or(0, |last| last.min(MAX_LAYERS) + 1);
    let mut settings = config.settings()?;
    let divisors = if config.family.has_rope { rope::convert(&config, &mut settings)? } else { None };
    let from_fields = (config.family.tensors)(&config)?;
    config.refuse_unread()?;
    (config.family.gather)(&config, &shards, &mut entries, &mut settings)?;
    generation::convert(folder, &config.fields, &mut settings)?;
    let mut tensors = tensors::convert(folder, &shards, &Layout::new(config.family, &settings), config.tied, &entries)?;
    config.check_biases(&mut tensors)?;
    tensors.extend(from_fields.into_iter().chain(divisors));
    Ok(Contents { shards, settings, tensors })
}

/// Says which file holds each tensor.
#[derive(Default, Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The tensors of all shards. Of a tensor that is stored twice, the copy that the index names counts.
fn read_entries(shards: &[Shard], index: &Index) -> Result<Vec<Stored>, Error> {
    let mut listed = Vec::new();
    let mut unlisted = Vec::new();
    for (number, shard) in shards.iter().enumerate() {
        for entry in header::read(shard, number, names::is_wanted)? {
            let is_listed = index.weight_map.get(&entry.name).is_some_and(|file| shard.path.ends_with(file));
            if is_listed { listed.push(entry) } else { unlisted.push(entry) }
        }
    }
    let names: HashSet<&str> = listed.iter().map(|entry| entry.name.as_str()).collect();
    unlisted.retain(|entry| !names.contains(entry.name.as_str()));
    listed.append(&mut unlisted);
    Ok(listed)
}

fn open_shards(folder: &Path) -> Result<(Vec<Shard>, Index), Error> {
    let weights = folder.join(WEIGHTS);
    let index = folder.join(INDEX);
    if weights.exists() {
        return Ok((vec![Shard::open(&weights)?], Index::default()));
    }
    if !index.exists() {
        let cause = format!("this folder has neither {WEIGHTS} nor {INDEX}");
        return Err(Error::refused(folder, cause, "download the model's safetensors files, or a GGUF file of it"));
    }
    let contents: Index = read_json(&index)?;
    let names: BTreeSet<&String> = contents.weight_map.values().collect();
    let open = |name: &String| {
        if Path::new(name).file_name() != Some(name.as_ref()) {
            return Err(Error::layout(&index, format!("the shard {name:?} is not a file of this folder")));
        }
        Shard::open_part(&folder.join(name))
    };
    let shards = names.into_iter().map(open).collect::<Result<_, _>>()?;
    Ok((shards, contents))
}

/// Reads a JSON file as transformers would, whatever editor saved it.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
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
    let parsed = serde_json::from_slice(text).or_else(|_| serde_json::from_slice(&quote_non_finite(text)));
    parsed.map_err(|error| match error.is_data() {
        true => Error::layout(&shard.path, format!("its JSON is not as expected: {error}")),
        false => Error::damaged(&shard.path, format!("its JSON is not valid: {error}")),
    })
}

/// Python writes numbers that JSON lacks as bare words, and reads them back. They become strings here.
fn quote_non_finite(text: &[u8]) -> Vec<u8> {
    let string_or_word = Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("the expression is valid");
    let quote = |found: &Captures| match found.get(1) {
        Some(word) => [b"\"", word.as_bytes(), b"\""].concat(),
        None => found[0].to_vec(),
    };
    string_or_word.replace_all(text, quote).into_owned()
}
