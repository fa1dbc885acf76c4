//! Reads the vocabulary from the files that transformers saves beside a model's weights.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::Error;
use crate::splitting::{DIGIT, GPT2, LLAMA3, Splitting};
use crate::vocabulary::{MAX_TOKENS, Roles, Token, Vocabulary, split_merge};

/// The largest `tokenizer.json` in use has about 32 MiB.
const MAX_FILE_MIB: u64 = 256;

#[derive(Deserialize)]
struct TokenizerJson {
    #[serde(default)]
    added_tokens: Vec<NumberedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct NumberedToken {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

#[derive(Deserialize)]
struct Bpe {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Ids,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    #[serde(default)]
    byte_fallback: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    BySpelling(HashMap<String, u32>),
    /// Unigram's list of scores, which is read only so that the refusal can name it.
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    add_bos_token: Option<bool>,
    bos_token: Value,
    eos_token: Value,
    unk_token: Value,
    pad_token: Value,
    chat_template: Value,
}

/// The keys that `config.json` and `generation_config.json` share. Each is an id or a list of ids.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelConfig {
    bos_token_id: Value,
    eos_token_id: Value,
}

pub(crate) fn read(folder: &Path) -> Result<Vocabulary, Error> {
    let path = folder.join("tokenizer.json");
    let json: TokenizerJson =
        read_json(&path)?.ok_or_else(|| Error::File { path, cause: "there is no such file".into() })?;
    let config: TokenizerConfig = read_json(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    let generation: ModelConfig = read_json(&folder.join("generation_config.json"))?.unwrap_or_default();
    let model: ModelConfig = read_json(&folder.join("config.json"))?.unwrap_or_default();

    let bpe = json.model;
    let normal = match (bpe.kind.as_deref().unwrap_or("BPE"), bpe.vocab) {
        ("BPE", _) if bpe.byte_fallback => return Err(Error::not_byte_level("a SentencePiece tokenizer")),
        ("BPE", Ids::BySpelling(ids)) => ids,
        ("BPE", Ids::Other(_)) => return Err(Error::damaged("its vocabulary does not map tokens to ids")),
        (kind, _) => return Err(Error::not_byte_level(format!("a {kind} tokenizer"))),
    };
    if [bpe.continuing_subword_prefix, bpe.end_of_word_suffix].iter().flatten().any(|affix| !affix.is_empty()) {
        return Err(Error::not_byte_level("BPE that marks the ends of words"));
    }
    let splitting = Splitting {
        composes: composes(&json.normalizer)?,
        patterns: patterns(&json.pre_tokenizer)?,
        whole_words: bpe.ignore_merges,
    };
    let merges = bpe.merges.into_iter().map(|merge| match merge {
        Merge::Joined(joined) => split_merge(&joined),
        Merge::Pair(left, right) => Ok((left, right)),
    });
    let added = json.added_tokens.into_iter().map(|added| (added.id, added.token)).chain(config.added_tokens_decoder);
    let tokens = by_id(
        (normal.into_iter().map(|(spelling, id)| (id, Token::Normal(spelling))))
            .chain(added.map(|(id, token)| (id, Token::Added(token)))),
    )?;

    let id_of = |named: &Value| {
        let spelling = named.as_str().or(named["content"].as_str())?;
        (0..).zip(&tokens).find(|(_, token)| token.spelling() == Some(spelling)).map(|(id, _)| id)
    };
    let listed = |ids: [&Value; 2]| -> Vec<u32> {
        let each = ids.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        each.filter_map(Value::as_u64).filter(|&id| id < tokens.len() as u64).map(|id| id as u32).collect()
    };
    let leading = leading_token(&json.post_processor).and_then(id_of);
    let mut ends = listed([&generation.eos_token_id, &model.eos_token_id]);
    let roles = Roles {
        bos: (leading.or(id_of(&config.bos_token)))
            .or(listed([&generation.bos_token_id, &model.bos_token_id]).first().copied()),
        eos: id_of(&config.eos_token).or(ends.first().copied()),
        unknown: id_of(&config.unk_token),
        padding: id_of(&config.pad_token),
    };
    let mut seen: HashSet<u32> = roles.eos.into_iter().collect();
    ends.retain(|&id| seen.insert(id));
    Ok(Vocabulary {
        merges: merges.collect::<Result<_, _>>()?,
        tokens,
        splitting,
        roles,
        adds_bos: leading.is_some() || config.add_bos_token == Some(true),
        other_ends: ends,
        template: read_text(&folder.join("chat_template.jinja"))?.or(default_template(&config.chat_template)),
    })
}

/// Later entries replace earlier ones with the same id.
fn by_id(entries: impl Iterator<Item = (u32, Token)>) -> Result<Vec<Token>, Error> {
    let mut tokens = Vec::new();
    for (id, token) in entries {
        let id = id as usize;
        if id >= MAX_TOKENS {
            return Err(Error::damaged(format!("it has a token with id {id}, and the limit is {MAX_TOKENS}")));
        }
        tokens.resize(tokens.len().max(id + 1), Token::Unused);
        tokens[id] = token;
    }
    Ok(tokens)
}

/// A stage of the pipeline is null, one step, or a `Sequence` with its steps under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn composes(normalizer: &Value) -> Result<bool, Error> {
    let steps = steps(normalizer, "normalizers");
    match steps.iter().find(|step| step["type"] != "NFC") {
        Some(step) => Err(Error::not_byte_level(format!("the normalizer {}", step["type"]))),
        None => Ok(!steps.is_empty()),
    }
}

fn patterns(pre_tokenizer: &Value) -> Result<Vec<String>, Error> {
    let refuse = |step: &Value| Error::not_byte_level(format!("the pre-tokenizer {step}"));
    let steps = steps(pre_tokenizer, "pretokenizers");
    let (last, earlier) = steps.split_last().ok_or_else(|| refuse(pre_tokenizer))?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return Err(refuse(last));
    }
    let pattern = |step: &&Value| {
        let keeps = (step["behavior"].as_str(), step["invert"].as_bool());
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str(), keeps) {
            (Some("Digits"), ..) if step["individual_digits"] == true => Ok(DIGIT.to_owned()),
            // Removing what Llama 3's pattern does not match removes nothing, for it matches every character.
            (Some("Split"), Some(regex), (Some("Isolated"), _))
            | (Some("Split"), Some(regex @ LLAMA3), (Some("Removed"), Some(true))) => Ok(regex.to_owned()),
            _ => Err(refuse(step)),
        }
    };
    let built_in = (last["use_regex"] != false).then(|| Ok(GPT2.to_owned()));
    earlier.iter().map(pattern).chain(built_in).collect()
}

/// The spelling of the token that the post-processor puts before every text.
fn leading_token(post_processor: &Value) -> Option<&Value> {
    steps(post_processor, "processors").into_iter().find_map(|step| step.pointer("/single/0/SpecialToken/id"))
}

/// `chat_template` is one template, or a list of named ones.
fn default_template(templates: &Value) -> Option<String> {
    let chosen = match templates.as_array() {
        Some(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        None => templates,
    };
    chosen.as_str().map(str::to_owned)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parsed = read_text(path)?.map(|text| serde_json::from_str(&text)).transpose();
    parsed.map_err(|error| Error::File { path: path.into(), cause: error.to_string() })
}

/// Gives `None` where there is no such file.
fn read_text(path: &Path) -> Result<Option<String>, Error> {
    if !path.is_file() {
        return Ok(None);
    }
    let fail = |cause: String| Error::File { path: path.into(), cause };
    let mut text = String::new();
    let limit = MAX_FILE_MIB << 20;
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_string(&mut text));
    if read.map_err(|error| fail(error.to_string()))? as u64 > limit {
        return Err(fail(format!("it is larger than the limit of {MAX_FILE_MIB} MiB")));
    }
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}
