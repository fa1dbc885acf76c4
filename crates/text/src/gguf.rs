//! The vocabulary as a GGUF's `tokenizer.*` keys, in both directions.

use outcore_formats::{Array, KeyPatterns, ModelFile, Settings, Strings, Value, token_type};

use crate::Error;
use crate::pre_tokenizer::NamedPreTokenizer;
use crate::sentencepiece::{self, LeadingSpace, MergePriority, SPACE};
use crate::vocabulary::{MAX_TOKENS, Merges, Scheme, SpecialTokens, Token, Vocabulary, check_token_count, split_merge};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const ADD_SPACE: &str = "tokenizer.ggml.add_space_prefix";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const BOS: &str = "tokenizer.ggml.bos_token_id";
const EOS: &str = "tokenizer.ggml.eos_token_id";
const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
const PADDING: &str = "tokenizer.ggml.padding_token_id";
const OTHER_ENDS: [&str; 2] = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
/// Ollama's list of all end tokens. llama.cpp has only [`EOS`] and [`OTHER_ENDS`].
const ALL_ENDS: &str = "tokenizer.ggml.eos_token_ids";
const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
const NFC: &str = "tokenizer.ggml.normalizer.nfc";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
const TEMPLATE: &str = "tokenizer.chat_template";
const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";

/// The keys that are read here.
const READ: [&str; 12] =
    [MODEL, PRE, TOKENS, TYPES, MERGES, SCORES, ADD_SPACE, ALL_ENDS, SUPPRESSED, NFC, PREPEND_SCHEME, TEMPLATE];
/// The other keys under `tokenizer.` that change no prompt's ids: more roles, tokens that go around a finished text,
/// the tidying of decoded text, and templates and copies for other programs.
const HARMLESS: KeyPatterns = KeyPatterns(
    "*_token_id *_token_ids *_token tokenizer.ggml.token_type_count tokenizer.ggml.clean_spaces tokenizer.chat_template*
     tokenizer.huggingface.*",
);

// The values of `MODEL`.
const BYTE_LEVEL: &str = "gpt2";
const PIECES_BY_SCORE: &str = "llama";
const PIECES_BY_MERGES: &str = "gemma4";

/// Gemma 4's control tokens that are filed as user-defined, so that llama.cpp shows them to its chat parser.
const SHOWN_CONTROLS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];
/// Gemma 3's control tokens that some files have as plain text.
const MISFILED_CONTROLS: [&str; 2] = ["<start_of_turn>", "<end_of_turn>"];

pub(crate) fn token(spelling: &str, kind: i32) -> Token {
    match kind {
        token_type::CONTROL | token_type::UNKNOWN => Token::added(spelling, true),
        token_type::USER_DEFINED => Token::added(spelling, SHOWN_CONTROLS.contains(&spelling)),
        token_type::UNUSED => Token::Unused,
        _ => Token::Normal(spelling.into()),
    }
}

fn missing(key: &str) -> Error {
    Error::unsupported(format!("a vocabulary with no {key}"))
}

fn unsupported_setting(key: &str, value: &Value) -> Error {
    Error::unsupported(format!("the setting {key} = {value}"))
}

/// Refuses a key that would change the ids and is not applied. A switch that is off changes nothing.
fn check_settings(settings: &Settings, model: &str) -> Result<(), Error> {
    let is_applied = |key: &str, value: &Value| match key {
        _ if *value == Value::Bool(false) => true,
        NFC => model == BYTE_LEVEL,
        // With scores, `ADD_SPACE` says the same.
        PREPEND_SCHEME => model == PIECES_BY_SCORE || *value == "never".into(),
        _ => READ.contains(&key) || HARMLESS.matches(key),
    };
    let refused = settings.iter().find(|(key, value)| key.starts_with("tokenizer.") && !is_applied(key, value));
    refused.map_or(Ok(()), |(key, value)| Err(unsupported_setting(key, value)))
}

fn id_list(settings: &Settings, key: &str) -> Result<Vec<u32>, Error> {
    Ok(settings.integers(key)?.into_iter().flatten().filter_map(|id| id.try_into().ok()).collect())
}

/// The ids that the model must never generate. A folder's are among its settings too.
pub(crate) fn suppressed(settings: &Settings) -> Result<Vec<u32>, Error> {
    let mut ids = id_list(settings, SUPPRESSED)?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}

/// What follows from the kind of tokenizer: its scheme, and what holds where the file does not say.
struct Defaults {
    scheme: Scheme,
    adds_bos: bool,
    ids: SpecialTokens,
}

pub(crate) fn read(settings: &Settings) -> Result<Vocabulary, Error> {
    let model = settings.string(MODEL)?.ok_or_else(|| missing(MODEL))?;
    let merges = || -> Result<Merges, Error> {
        settings.strings(MERGES)?.ok_or_else(|| missing(MERGES))?.iter().map(split_merge).collect()
    };

    let Defaults { scheme, adds_bos, ids: usual } = match model {
        BYTE_LEVEL => {
            let named = NamedPreTokenizer::find(settings.string(PRE)?.ok_or_else(|| missing(PRE))?)?;
            let mut pre_tokenizer = named.pre_tokenizer();
            pre_tokenizer.normalizes_nfc = settings.flag(NFC)?.unwrap_or(pre_tokenizer.normalizes_nfc);
            Defaults {
                scheme: Scheme::ByteLevel(pre_tokenizer, merges()?),
                adds_bos: named.adds_bos,
                ids: SpecialTokens::default(),
            }
        }
        PIECES_BY_SCORE => {
            let leading = LeadingSpace::always_if(settings.flag(ADD_SPACE)? != Some(false));
            let ids = SpecialTokens { unknown: Some(0), bos: Some(1), eos: Some(2), padding: None };
            Defaults {
                scheme: Scheme::SentencePiece(leading, MergePriority::Scores(scores(settings)?)),
                adds_bos: true,
                ids,
            }
        }
        PIECES_BY_MERGES => {
            let scheme = Scheme::SentencePiece(LeadingSpace::Never, MergePriority::Merges(merges()?));
            Defaults { scheme, adds_bos: true, ids: SpecialTokens::default() }
        }
        other => return Err(Error::unsupported(format!("the tokenizer {other:?}"))),
    };
    check_settings(settings, model)?;
    let spellings = settings.strings(TOKENS)?.ok_or_else(|| missing(TOKENS))?;
    let count = spellings.len();
    check_token_count(count)?;
    let types = settings.integers(TYPES)?.unwrap_or_else(|| vec![token_type::NORMAL.into(); count]);
    if types.len() != count {
        return Err(Error::damaged(format!("it has {count} tokens, and types for {}", types.len())));
    }
    if let Scheme::SentencePiece(_, MergePriority::Scores(scores)) = &scheme
        && scores.len() != count
    {
        return Err(Error::damaged(format!("it has {count} tokens, and scores for {}", scores.len())));
    }
    let token = |(spelling, kind): (&str, i64)| match MISFILED_CONTROLS.contains(&spelling) {
        true => Token::added(spelling, true),
        false => token(spelling, kind.try_into().unwrap_or(token_type::NORMAL)),
    };
    // Converters write -1 or the like for a token that a model lacks. llama.cpp ignores such ids too.
    let id = |key, usual: Option<u32>| {
        let usual = usual.map(|id| id as usize);
        settings.count(key).map(|id| id.or(usual).filter(|&id| id < count).map(|id| id as u32))
    };
    let mut other_ends = id_list(settings, ALL_ENDS)?;
    other_ends.retain(|&id| (id as usize) < count);
    for key in OTHER_ENDS {
        other_ends.extend(id(key, None)?);
    }
    Ok(Vocabulary {
        tokens: spellings.iter().zip(types).map(token).collect(),
        scheme,
        special_tokens: SpecialTokens {
            bos: id(BOS, usual.bos)?,
            eos: id(EOS, usual.eos)?,
            unknown: id(UNKNOWN, usual.unknown)?,
            padding: id(PADDING, None)?,
        },
        adds_bos: settings.flag(ADD_BOS)?.unwrap_or(adds_bos),
        other_ends,
        template: settings.string(TEMPLATE)?.map(str::to_owned),
        tool_template: settings.string(TOOL_TEMPLATE)?.map(str::to_owned),
    })
}

fn scores(settings: &Settings) -> Result<Vec<f32>, Error> {
    match settings.get(SCORES) {
        Some(Value::Array(Array::F32(scores))) => Ok(scores.clone()),
        _ => Ok(settings.integers(SCORES)?.ok_or_else(|| missing(SCORES))?.iter().map(|&n| n as f32).collect()),
    }
}

/// The `tokenizer.*` keys that a GGUF of `model` needs besides the model's own settings: none, if it is a GGUF.
pub fn gguf_settings(model: &ModelFile) -> Result<Settings, Error> {
    let mut settings = Settings::new();
    if model.folder().is_none() {
        return Ok(settings);
    }
    let vocabulary = Vocabulary::read(model)?;
    let is_gemma4 = vocabulary.is_gemma4();
    let Vocabulary { mut tokens, scheme, special_tokens, adds_bos, mut other_ends, template, tool_template } =
        vocabulary;
    // llama.cpp takes the embedding's size from the number of tokens. Gemma 3 adds one for images to models that
    // have no row for it.
    let rows = model.tensor("token_embd.weight").map_or(tokens.len(), |embedding| embedding.rows);
    if rows > MAX_TOKENS || tokens.iter().skip(rows).any(|token| matches!(token, Token::Normal(_))) {
        let what = format!("a GGUF with {} tokens for an embedding of {rows} rows", tokens.len());
        return Err(Error::Unsupported { what, supported: "a row for each token".into() });
    }
    tokens.resize(rows, Token::Unused);

    let has_pieces = matches!(scheme, Scheme::SentencePiece(..));
    let joined = |merges: Merges| merges.iter().map(|(left, right)| format!("{left} {right}")).collect::<Strings>();
    match scheme {
        Scheme::ByteLevel(pre_tokenizer, merges) => {
            settings.insert(MODEL, BYTE_LEVEL);
            settings.insert(PRE, pre_tokenizer.name()?);
            settings.insert(MERGES, joined(merges));
        }
        Scheme::SentencePiece(_, MergePriority::Merges(merges)) if is_gemma4 => {
            settings.insert(MODEL, PIECES_BY_MERGES);
            settings.insert(MERGES, joined(merges));
            settings.insert(ADD_SPACE, false);
        }
        Scheme::SentencePiece(leading, priority) => {
            settings.insert(MODEL, PIECES_BY_SCORE);
            settings.insert(PRE, "default");
            settings.insert(SCORES, Value::Array(Array::F32(priority.scores(&tokens))));
            settings.insert(ADD_SPACE, leading != LeadingSpace::Never);
        }
    }
    let spelling = |(id, token): (usize, &Token)| match token {
        // llama.cpp finds and prints user-defined tokens as they are spelled.
        Token::Added(added) if has_pieces && !is_gemma4 && !added.special => added.content.replace(SPACE, " "),
        _ => token.spelling().map_or_else(|| format!("[PAD{id}]"), str::to_owned),
    };
    let kind = |token: &Token| match token {
        Token::Normal(spelling) if has_pieces && sentencepiece::byte(spelling).is_some() => token_type::BYTE,
        Token::Normal(_) => token_type::NORMAL,
        Token::Added(added) if added.special && !SHOWN_CONTROLS.contains(&&*added.content) => token_type::CONTROL,
        Token::Added(_) => token_type::USER_DEFINED,
        Token::Unused => token_type::UNUSED,
    };
    settings.insert(TOKENS, tokens.iter().enumerate().map(spelling).collect::<Strings>());
    settings.insert(TYPES, tokens.iter().map(kind).collect::<Vec<_>>());
    settings.insert(ADD_BOS, adds_bos);
    if other_ends.len() > OTHER_ENDS.len() {
        let all: Vec<i32> = special_tokens.eos.iter().chain(&other_ends).map(|&id| id as i32).collect();
        settings.insert(ALL_ENDS, all);
        // llama.cpp knows the usual ones by their spelling, so its two keys go to the others.
        other_ends.sort_by_key(|&id| tokens.get(id as usize).is_some_and(Token::ends_turn));
    }
    let ids = [
        (BOS, special_tokens.bos),
        (EOS, special_tokens.eos),
        (UNKNOWN, special_tokens.unknown),
        (PADDING, special_tokens.padding),
    ];
    let ids = ids.into_iter().filter_map(|(key, id)| Some((key, id?)));
    for (key, id) in ids.chain(OTHER_ENDS.into_iter().zip(other_ends)) {
        settings.insert(key, id);
    }
    for (key, template) in [(TEMPLATE, template), (TOOL_TEMPLATE, tool_template)] {
        if let Some(template) = template {
            settings.insert(key, template);
        }
    }
    Ok(settings)
}
