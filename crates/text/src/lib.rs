//! Tokenizers, chat templates and streamed decoding.
