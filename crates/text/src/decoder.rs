//! Ids to text, one at a time.

use crate::Tokenizer;

/// Turns ids into text as they arrive, holding back the start of a character that spans tokens.
///
/// The pieces add up to the text of all the ids at once. Bytes that are not UTF-8 become U+FFFD, a control token
/// gives its spelling, and an id that the tokenizer lacks gives nothing.
///
/// SentencePiece puts a space before a text. It is dropped after a BOS, and kept elsewhere: ids that start without one
/// continue a prompt, from which the space parts their first word.
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// The start of an unfinished character: at most three bytes.
    pending: Vec<u8>,
    at_added_space: bool,
}

impl Decoder {
    /// The text that `id` completes, which may be empty.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        let piece = tokenizer.bytes(id);
        let piece = piece.strip_prefix(b" ").filter(|_| self.at_added_space).unwrap_or(piece);
        self.at_added_space = tokenizer.adds_space && tokenizer.special_tokens.bos == Some(id);
        self.push_bytes(piece)
    }

    /// The text that remains when no more ids will come: U+FFFD if the last character was cut short.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.pending[..ready]).into_owned();
        self.pending.drain(..ready);
        text
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::Decoder;

    /// The first and last byte of each class that UTF-8 tells apart.
    const EDGES: &[u8] = b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_cutting_gives_the_text_of_the_whole(pieces in vec(vec(select(EDGES), 0..4), 0..12)) {
            let mut decoder = Decoder::default();
            let mut text = String::new();
            for piece in &pieces {
                text += &decoder.push_bytes(piece);
                prop_assert!(decoder.pending.len() <= 3);
            }
            let whole = pieces.concat();
            prop_assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&whole));
        }
    }
}
