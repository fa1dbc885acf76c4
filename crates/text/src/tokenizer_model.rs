//! Reads `tokenizer.model`, the protocol buffer in which the SentencePiece library saves a model.

use std::path::Path;

use prost::Message;

use outcore_formats::token_type;

use crate::Error;
use crate::gguf::token;
use crate::sentencepiece::{LeadingSpace, MergePriority, SPACE};
use crate::vocabulary::{Scheme, SpecialTokens, Vocabulary, check_token_count};

const UNIGRAM: i32 = 1;
const BPE: i32 = 2;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = 2)]
    training: Option<Training>,
    #[prost(message, optional, tag = 3)]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = 1)]
    spelling: String,
    #[prost(float, tag = 2)]
    score: f32,
    #[prost(int32, tag = 3, default = 1)]
    kind: i32,
}

#[derive(Message)]
struct Training {
    #[prost(int32, tag = 3, default = 1)]
    algorithm: i32,
    #[prost(bool, tag = 24)]
    spaces_end_words: bool,
    #[prost(int32, tag = 41, default = 1)]
    bos: i32,
    #[prost(int32, tag = 42, default = 2)]
    eos: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(bytes = "vec", tag = 2)]
    replacements: Vec<u8>,
    #[prost(bool, tag = 3, default = true)]
    adds_space: bool,
    #[prost(bool, tag = 4, default = true)]
    squeezes_spaces: bool,
    #[prost(bool, tag = 5, default = true)]
    marks_spaces: bool,
}

pub(crate) fn read(path: &Path, bytes: &[u8]) -> Result<Vocabulary, Error> {
    let fail = |cause: String| Error::File { path: path.into(), cause };
    // tiktoken's files have this name too. Their first token is `!`, in Base64.
    if bytes.starts_with(b"IQ== 0") {
        return Err(Error::unsupported("a tokenizer.model that is tiktoken's, and not a SentencePiece model,"));
    }
    // The two messages follow the pieces, so a file that was cut short lacks them.
    let Model { pieces, training: Some(training), normalizer: Some(normalizer) } =
        Model::decode(bytes).map_err(|error| fail(format!("it is not a SentencePiece model: {error}")))?
    else {
        return Err(fail("it is not a whole SentencePiece model".into()));
    };
    let features = [
        (training.algorithm == UNIGRAM, "Unigram".into()),
        (training.algorithm != BPE, format!("model type {}", training.algorithm)),
        (!normalizer.replacements.is_empty(), format!("normalizer {:?}", normalizer.name)),
        (normalizer.squeezes_spaces, "remove_extra_whitespaces".into()),
        (!normalizer.marks_spaces, "unescaped white space".into()),
        (training.spaces_end_words, "treat_whitespace_as_suffix".into()),
    ];
    if let Some((_, feature)) = features.into_iter().find(|(used, _)| *used) {
        return Err(Error::unsupported(format!("SentencePiece's {feature}")));
    }
    let count = pieces.len();
    check_token_count(count)?;

    let tokens = pieces.iter().map(|piece| match piece.kind {
        // The library looks for these once it has marked the spaces, and we do so before.
        token_type::USER_DEFINED => token(&piece.spelling.replace(SPACE, " "), piece.kind),
        kind => token(&piece.spelling, kind),
    });
    let priority = MergePriority::Scores(pieces.iter().map(|piece| piece.score).collect());
    let scheme = Scheme::SentencePiece(LeadingSpace::always_if(normalizer.adds_space), priority);
    let id = |id: i32| u32::try_from(id).ok().filter(|&id| (id as usize) < count);
    let unknown = pieces.iter().position(|piece| piece.kind == token_type::UNKNOWN).map(|id| id as u32);
    let special_tokens = SpecialTokens { bos: id(training.bos), eos: id(training.eos), unknown, padding: None };
    Ok(Vocabulary { special_tokens, ..Vocabulary::new(tokens.collect(), scheme) })
}
