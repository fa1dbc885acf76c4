//! The vocabulary as a GGUF's `tokenizer.*` keys, in both directions.

use outcore_formats::{ModelFile, Settings, Strings};
use tokenizers::AddedToken;

use crate::Error;
use crate::splitting::Named;
use crate::vocabulary::{MAX_TOKENS, Roles, Token, Vocabulary, split_merge};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const BOS: &str = "tokenizer.ggml.bos_token_id";
const EOS: &str = "tokenizer.ggml.eos_token_id";
const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
const PADDING: &str = "tokenizer.ggml.padding_token_id";
const OTHER_ENDS: [&str; 2] = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
const TEMPLATE: &str = "tokenizer.chat_template";

/// The value of [`MODEL`] for byte-level BPE.
const BYTE_LEVEL: &str = "gpt2";

/// The values in [`TYPES`].
mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
}

pub(crate) fn read(settings: &Settings) -> Result<Vocabulary, Error> {
    let missing = |key: &str| Error::damaged(format!("the file has no {key}"));
    match settings.string(MODEL)?.ok_or_else(|| missing(MODEL))? {
        BYTE_LEVEL => {}
        "llama" => return Err(Error::not_byte_level("a SentencePiece tokenizer (\"llama\")")),
        other => return Err(Error::not_byte_level(format!("the tokenizer {other:?}"))),
    }
    let named = Named::find(settings.string(PRE)?.ok_or_else(|| missing(PRE))?)?;
    let spellings = settings.strings(TOKENS)?.ok_or_else(|| missing(TOKENS))?;
    let count = spellings.len();
    if count > MAX_TOKENS {
        return Err(Error::damaged(format!("it has {count} tokens, and the limit is {MAX_TOKENS}")));
    }
    let types = settings.integers(TYPES)?.unwrap_or_else(|| vec![token_type::NORMAL.into(); count]);
    if types.len() != count {
        return Err(Error::damaged(format!("it has {count} tokens, and types for {}", types.len())));
    }
    let token = |(spelling, kind): (&str, i64)| match i32::try_from(kind) {
        Ok(token_type::CONTROL | token_type::UNKNOWN) => Token::Added(AddedToken::from(spelling, true)),
        Ok(token_type::USER_DEFINED) => Token::Added(AddedToken::from(spelling, false).normalized(false)),
        Ok(token_type::UNUSED) => Token::Unused,
        _ => Token::Normal(spelling.into()),
    };
    let merges = settings.strings(MERGES)?.ok_or_else(|| missing(MERGES))?;
    // Converters write -1 or the like for a token that a model lacks. llama.cpp ignores such ids too.
    let id = |key| settings.count(key).map(|id| id.filter(|&id| id < count).map(|id| id as u32));
    Ok(Vocabulary {
        tokens: spellings.iter().zip(types).map(token).collect(),
        merges: merges.iter().map(split_merge).collect::<Result<_, _>>()?,
        splitting: named.splitting(),
        roles: Roles { bos: id(BOS)?, eos: id(EOS)?, unknown: id(UNKNOWN)?, padding: id(PADDING)? },
        adds_bos: settings.flag(ADD_BOS)?.unwrap_or(named.adds_bos),
        other_ends: OTHER_ENDS.into_iter().filter_map(|key| id(key).transpose()).collect::<Result<_, _>>()?,
        template: settings.string(TEMPLATE)?.map(str::to_owned),
    })
}

/// The `tokenizer.*` keys that a GGUF of `model` needs besides the model's own settings: none, if it is a GGUF.
pub fn gguf_settings(model: &ModelFile) -> Result<Settings, Error> {
    let mut settings = Settings::new();
    if model.folder().is_none() {
        return Ok(settings);
    }
    let Vocabulary { mut tokens, merges, splitting, roles, adds_bos, other_ends, template } = Vocabulary::read(model)?;
    // llama.cpp takes the embedding's size from the number of tokens.
    let rows = model.tensor("token_embd.weight").map_or(tokens.len(), |embedding| embedding.rows);
    if !(tokens.len()..=MAX_TOKENS).contains(&rows) {
        return Err(Error::damaged(format!("it has {} tokens for an embedding of {rows} rows", tokens.len())));
    }
    tokens.resize(rows, Token::Unused);
    let spelling = |(id, token): (usize, &Token)| token.spelling().map_or_else(|| format!("[PAD{id}]"), str::to_owned);
    let kind = |token: &Token| match token {
        Token::Normal(_) => token_type::NORMAL,
        Token::Added(added) if added.special => token_type::CONTROL,
        Token::Added(_) => token_type::USER_DEFINED,
        Token::Unused => token_type::UNUSED,
    };
    settings.insert(MODEL, BYTE_LEVEL);
    settings.insert(PRE, splitting.name()?);
    settings.insert(TOKENS, tokens.iter().enumerate().map(spelling).collect::<Strings>());
    settings.insert(TYPES, tokens.iter().map(kind).collect::<Vec<_>>());
    settings.insert(MERGES, merges.iter().map(|(left, right)| format!("{left} {right}")).collect::<Strings>());
    settings.insert(ADD_BOS, adds_bos);
    let ids = [(BOS, roles.bos), (EOS, roles.eos), (UNKNOWN, roles.unknown), (PADDING, roles.padding)];
    let ids = ids.into_iter().filter_map(|(key, id)| Some((key, id?)));
    for (key, id) in ids.chain(OTHER_ENDS.into_iter().zip(other_ends)) {
        settings.insert(key, id);
    }
    if let Some(template) = template {
        settings.insert(TEMPLATE, template);
    }
    Ok(settings)
}
