//! Tokenizers, chat templates and streamed decoding.
//!
//! A folder's `tokenizer.json`, `tokenizer.model` or `tiktoken.model`, and a GGUF's `tokenizer.*` keys, are all read
//! into one vocabulary, of byte-level BPE or of SentencePiece's. From that come the [`Tokenizer`], and the keys that a
//! new GGUF needs ([`gguf_settings`]). A [`ChatTemplate`] turns [`Message`]s into a prompt's ids, and a [`Decoder`]
//! turns generated ids back into text as they arrive. A [`Grammar`] limits which ids may come next, and a
//! [`ReplyParser`] finds the reasoning and the tool calls in that text.

mod byte_level;
mod chat;
mod decoder;
mod effort;
mod encoding;
mod error;
mod folder;
mod gguf;
mod grammar;
mod infill;
mod jinja;
mod lenient_json;
mod message;
mod pre_tokenizer;
mod python_json;
mod sentencepiece;
mod template;
mod tiktoken;
mod tokenizer;
mod tokenizer_json;
mod tokenizer_model;
mod vocabulary;

pub use chat::{Conversation, Piece, Prompt, ReplyParser, Tool};
pub use decoder::Decoder;
pub use error::Error;
pub use gguf::gguf_settings;
pub use grammar::{Constraint, Grammar};
pub use infill::{Infill, Snippet};
pub use lenient_json::parse_json;
pub use message::{Message, ToolCall};
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
