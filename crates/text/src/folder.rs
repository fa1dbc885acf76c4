//! Reads the vocabulary from the files that transformers saves beside a model's weights.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use outcore_formats::{JsonKeys, KeyPatterns};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::sentencepiece::LeadingSpace;
use crate::tokenizer_json::TokenizerJson;
use crate::vocabulary::{Scheme, SpecialTokens, Token, Vocabulary, set_token};
use crate::{Error, tiktoken, tokenizer_model};

/// The largest `tokenizer.json` in use has about 32 MiB.
const MAX_TEXT_MIB: u64 = 256;
/// The largest `tokenizer.model` in use has under 5 MiB.
const MAX_MODEL_MIB: u64 = 32;

/// The keys of `tokenizer_config.json` that change a text before it is split.
const CONFIG_KEYS: JsonKeys = JsonKeys {
    significant: KeyPatterns("*lower* *accent* *normaliz* split_* remove_* sp_model_kwargs"),
    harmless: KeyPatterns("keep_accents"),
};
const DEFAULT: &str = "default";
/// DeepSeek V4 is published with a Python script in place of a template.
const DEEPSEEK_V4_TEMPLATE: &str = include_str!("deepseek_v4.jinja");
const TIKTOKEN: &str = "tiktoken.model";
/// Vocabularies in forms that are not read.
const OTHER_FORMS: [&str; 5] = ["tekken.json", "vocab.json", "vocab.txt", "qwen.tiktoken", TIKTOKEN];

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerConfig {
    added_tokens_decoder: BTreeMap<u32, ListedToken>,
    add_bos_token: Option<bool>,
    add_prefix_space: Option<bool>,
    bos_token: Value,
    eos_token: Value,
    unk_token: Value,
    pad_token: Value,
    additional_special_tokens: Value,
    extra_special_tokens: Value,
    chat_template: Value,
    tokenizer_class: Value,
    #[serde(flatten)]
    unread: Map<String, Value>,
}

/// An added token, whose flags may be left out here, as they may not in `tokenizer.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ListedToken {
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
}

/// What is read of `config.json` and `generation_config.json`. A token's key has an id or a list of ids.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelConfig {
    bos_token_id: Value,
    eos_token_id: Value,
    /// A multimodal model has the ids here too.
    text_config: Value,
    model_type: Value,
}

pub(crate) fn read(folder: &Path) -> Result<Vocabulary, Error> {
    let config: TokenizerConfig = read_json(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
    if let Some((key, value)) = config.unread.iter().find(|(key, value)| CONFIG_KEYS.refuses(key, value)) {
        return Err(Error::unsupported(format!("{key} = {value} in tokenizer_config.json")));
    }
    // Older folders name their special tokens only here.
    let special: TokenizerConfig = read_json(&folder.join("special_tokens_map.json"))?.unwrap_or_default();
    let generation: ModelConfig = read_model_json(&folder.join("generation_config.json"))?;
    let model: ModelConfig = read_model_json(&folder.join("config.json"))?;
    let mut vocabulary = match read_json::<TokenizerJson>(&folder.join("tokenizer.json"))? {
        Some(json) => json.vocabulary()?,
        None if config.tokenizer_class == tiktoken::KIMI_CLASS => read_tiktoken(&folder.join(TIKTOKEN))?,
        None => read_sentencepiece(folder, &config)?,
    };
    for (id, ListedToken { content, special, single_word, lstrip, rstrip, normalized }) in config.added_tokens_decoder {
        let normalized = normalized.unwrap_or(!special);
        let token = AddedToken { content, special, single_word, lstrip, rstrip, normalized };
        set_token(&mut vocabulary.tokens, id, Token::Added(token))?;
    }

    make_controls(&mut vocabulary.tokens, [&config.additional_special_tokens, &config.extra_special_tokens]);

    let id_of = |named: [&Value; 2]| named.into_iter().find_map(|named| vocabulary.id(spelling(named)?));
    let listed = |ids: [&Value; 3]| -> Vec<u32> {
        let each = ids.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        each.filter_map(Value::as_u64).filter(|&id| id < vocabulary.tokens.len() as u64).map(|id| id as u32).collect()
    };
    let own = vocabulary.special_tokens;
    let mut ends = listed([&generation.eos_token_id, &model.eos_token_id, &model.text_config["eos_token_id"]]);
    let special_tokens = SpecialTokens {
        bos: (own.bos.or(id_of([&config.bos_token, &special.bos_token]))).or(listed([
            &generation.bos_token_id,
            &model.bos_token_id,
            &model.text_config["bos_token_id"],
        ])
        .first()
        .copied()),
        eos: id_of([&config.eos_token, &special.eos_token]).or(ends.first().copied()).or(own.eos),
        unknown: own.unknown.or(id_of([&config.unk_token, &special.unk_token])),
        padding: id_of([&config.pad_token, &special.pad_token]),
    };
    let mut seen: HashSet<u32> = special_tokens.eos.into_iter().collect();
    ends.retain(|&id| seen.insert(id));
    mark_controls(&mut vocabulary.tokens, &seen);
    // Gemma 3 with a vision tower keeps its template with its processor's files.
    let processor: TokenizerConfig = read_json(&folder.join("chat_template.json"))?.unwrap_or_default();
    let template = (read_text(&folder.join("chat_template.jinja"))?)
        .or(named_template(&config.chat_template, DEFAULT))
        .or(named_template(&processor.chat_template, DEFAULT))
        .or((model.model_type == "deepseek_v4").then(|| DEEPSEEK_V4_TEMPLATE.into()));
    let tool_template = read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?
        .or(named_template(&config.chat_template, "tool_use"));
    let adds_bos = vocabulary.adds_bos || config.add_bos_token == Some(true);
    Ok(Vocabulary { special_tokens, adds_bos, other_ends: ends, template, tool_template, ..vocabulary })
}

/// A token is named by its spelling, or by an object that holds it.
fn spelling(named: &Value) -> Option<&str> {
    named.as_str().or(named["content"].as_str())
}

/// transformers makes control tokens of the plain ones in these lists, or in these maps of roles.
fn make_controls(tokens: &mut [Token], lists: [&Value; 2]) {
    let in_lists = lists.into_iter().filter_map(Value::as_array).flatten();
    let in_maps = lists.into_iter().filter_map(Value::as_object).flat_map(Map::values);
    let special: HashSet<&str> = in_lists.chain(in_maps).filter_map(spelling).collect();
    for token in tokens {
        if let Token::Normal(spelling) = token
            && special.contains(spelling.as_str())
        {
            *token = Token::added(spelling, true);
        }
    }
}

/// DeepSeek and Kimi leave the marks of roles and calls as plain added tokens, and Laguna the end of a turn, so a
/// message could spell them. They become control tokens here, as they do in llama.cpp's converter.
fn mark_controls(tokens: &mut [Token], ends: &HashSet<u32>) {
    let is_mark = |text: &str| {
        [("<|", "|>"), ("<｜", "｜>")].iter().any(|(open, close)| text.starts_with(open) && text.ends_with(close))
    };
    for (id, token) in (0..).zip(tokens) {
        if let Token::Added(added) = token {
            added.special |= ends.contains(&id) || is_mark(&added.content);
        }
    }
}

fn read_tiktoken(path: &Path) -> Result<Vocabulary, Error> {
    let absent = || Error::File { path: path.into(), cause: "there is no such file, and no tokenizer.json".into() };
    tiktoken::read(path, &read_text(path)?.ok_or_else(absent)?)
}

fn read_sentencepiece(folder: &Path, config: &TokenizerConfig) -> Result<Vocabulary, Error> {
    let path = folder.join("tokenizer.model");
    let Some(bytes) = read_bytes(&path, MAX_MODEL_MIB)? else {
        if let Some(name) = OTHER_FORMS.iter().find(|name| folder.join(name).exists()) {
            let supported = "a tokenizer.json, which transformers can save for it".into();
            return Err(Error::Unsupported { what: format!("a vocabulary in {name} alone"), supported });
        }
        let cause = "there is no such file, and no tokenizer.model".into();
        return Err(Error::File { path: folder.join("tokenizer.json"), cause });
    };
    let mut vocabulary = tokenizer_model::read(&path, &bytes)?;
    let added: BTreeMap<String, u32> = read_json(&folder.join("added_tokens.json"))?.unwrap_or_default();
    // transformers also lists here some tokens that the model has already, which keep their kind.
    let own = vocabulary.tokens.len();
    for (spelling, id) in added.into_iter().filter(|&(_, id)| id as usize >= own) {
        set_token(&mut vocabulary.tokens, id, Token::added(&spelling, false))?;
    }
    if let Scheme::SentencePiece(leading, _) = &mut vocabulary.scheme
        && config.add_prefix_space == Some(false)
    {
        *leading = LeadingSpace::Never;
    }
    Ok(Vocabulary { adds_bos: config.add_bos_token.unwrap_or(true), ..vocabulary })
}

/// `chat_template` is one template, or a list of named ones.
fn named_template(templates: &Value, name: &str) -> Option<String> {
    let chosen = match templates.as_array() {
        Some(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        None => Some(templates).filter(|_| name == DEFAULT)?,
    };
    chosen.as_str().map(str::to_owned)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parsed = read_text(path)?.map(|text| serde_json::from_str(&text)).transpose();
    parsed.map_err(|error| Error::File { path: path.into(), cause: error.to_string() })
}

/// Reads a file that `outcore-formats` reads too, in the same way.
fn read_model_json(path: &Path) -> Result<ModelConfig, Error> {
    Ok(if path.is_file() { outcore_formats::read_json(path)? } else { ModelConfig::default() })
}

fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let text = read_bytes(path, MAX_TEXT_MIB)?.map(String::from_utf8).transpose();
    let text = text.map_err(|error| Error::File { path: path.into(), cause: error.to_string() })?;
    Ok(text.map(|text| text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)))
}

/// Gives `None` where there is no such file.
fn read_bytes(path: &Path, max_mib: u64) -> Result<Option<Vec<u8>>, Error> {
    if !path.is_file() {
        return Ok(None);
    }
    let fail = |cause: String| Error::File { path: path.into(), cause };
    let mut bytes = Vec::new();
    let limit = max_mib << 20;
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|error| fail(error.to_string()))? as u64 > limit {
        return Err(fail(format!("it is larger than the limit of {max_mib} MiB")));
    }
    Ok(Some(bytes))
}
