//! Feeds replies to a parser and to a grammar.

use outcore_text::{Piece, Prompt, ReplyParser, Tokenizer};
use serde_json::{Value, json};

/// All that a parser has made of a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub reasoning: String,
    pub text: String,
    /// With neighbours of one kind joined.
    pub pieces: Vec<Piece>,
}

impl Reply {
    /// A limit has ended a reply that `is_cut`.
    pub fn read<'a>(mut parser: ReplyParser, texts: impl IntoIterator<Item = &'a str>, is_cut: bool) -> Self {
        let mut pieces: Vec<Piece> = texts.into_iter().flat_map(|text| parser.push(text)).collect();
        pieces.extend(if is_cut { parser.cut_short() } else { parser.finish() });
        let mut reply = Self::default();
        for piece in pieces {
            match &piece {
                Piece::Reasoning(text) => reply.reasoning += text,
                Piece::Text(text) => reply.text += text,
                _ => {}
            }
            match (reply.pieces.last_mut(), piece) {
                (Some(Piece::Text(text)), Piece::Text(more))
                | (Some(Piece::Reasoning(text)), Piece::Reasoning(more))
                | (Some(Piece::Arguments(text)), Piece::Arguments(more)) => *text += &more,
                (_, piece) => reply.pieces.push(piece),
            }
        }
        reply
    }

    /// A list of each call's name and arguments, which must be a JSON object.
    pub fn calls(&self) -> Value {
        let call = |(at, piece): (usize, &Piece)| match (piece, self.pieces.get(at + 1)) {
            (Piece::Call(name), Some(Piece::Arguments(json))) => {
                let arguments: Value = serde_json::from_str(json).unwrap_or_default();
                assert!(arguments.is_object(), "{json}");
                Some(json!([name, arguments]))
            }
            (Piece::Call(name), _) => panic!("{name} has no arguments"),
            _ => None,
        };
        self.pieces.iter().enumerate().filter_map(call).collect()
    }
}

/// The pieces of a reply that the model has ended.
pub fn parse<'a>(parser: ReplyParser, texts: impl IntoIterator<Item = &'a str>) -> Vec<Piece> {
    Reply::read(parser, texts, false).pieces
}

pub fn characters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

/// Whether the prompt's grammar lets a model write `reply`, and end there.
pub fn follows(prompt: &Prompt, tokenizer: &Tokenizer, reply: &str) -> bool {
    let mut constraint = prompt.grammar.as_ref().unwrap().start();
    let mut logits = vec![0.0; tokenizer.vocabulary_size()];
    for id in tokenizer.encode(reply).unwrap() {
        // A mask that fails is a fault, and no refusal.
        constraint.mask(&mut logits).unwrap();
        // Where text is forced the mask has one way to cut it into tokens, so it does not decide.
        if constraint.accept(&[id]).is_err() {
            return false;
        }
        logits.fill(0.0);
    }
    constraint.mask(&mut logits).unwrap();
    (0..).zip(logits).any(|(id, logit)| tokenizer.is_end(id) && logit == 0.0)
}
