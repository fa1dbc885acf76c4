//! The logprobs of a prompt, on their way from the engine to a reply.

use outcore::{Decoder, PromptLogprob, Tokenizer};

use crate::output::Logprob;

/// The forms in which a request wants its prompts' logprobs. Each has its number of likeliest tokens for a position.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scoring {
    /// OpenAI's `echo` with `logprobs`: they come before the answer's, in the same lists.
    pub echoed: Option<usize>,
    /// vLLM's `prompt_logprobs`: they have a list of their own.
    pub listed: Option<usize>,
}

impl Scoring {
    /// As [`outcore::Request::prompt_logprobs`].
    pub fn top(self) -> Option<usize> {
        self.echoed.max(self.listed)
    }

    /// The bytes that the logprobs of so many tokens hold, in the engine or in one of a reply's lists.
    pub fn bytes(self, tokens: usize) -> usize {
        tokens * self.top().map_or(0, Logprob::bytes)
    }

    /// How many lists of a reply have them.
    pub fn lists(self) -> usize {
        [self.echoed, self.listed].into_iter().flatten().count()
    }
}

/// Makes the logprobs of a running choice's prompt, as the engine scores it.
pub(crate) struct PromptCursor {
    /// The next token, and the characters that those before it spell.
    position: usize,
    characters: usize,
    decoder: Decoder,
    /// The characters at the start that the tokenizer has added to the echoed text, such as a BOS.
    added: usize,
}

impl PromptCursor {
    /// For a `prompt` whose echo has so many characters.
    pub fn new(prompt: &[u32], echoed: usize, tokenizer: &Tokenizer) -> Self {
        let mut decoder = Decoder::default();
        let spelled: usize = prompt.iter().map(|&id| decoder.push(tokenizer, id).chars().count()).sum();
        Self { position: 0, characters: 0, decoder: Decoder::default(), added: spelled.saturating_sub(echoed) }
    }

    /// The next token of `ids`, if `scores` reach that far.
    pub fn advance(&mut self, ids: &[u32], scores: &[PromptLogprob], tokenizer: &Tokenizer) -> Option<Logprob> {
        let PromptLogprob { logprob, rank, top } = match self.position.checked_sub(1) {
            Some(index) => scores.get(index)?.clone(),
            None => PromptLogprob { logprob: f32::NAN, rank: 0, top: Vec::new() },
        };
        let id = ids[self.position];
        let offset = self.characters.saturating_sub(self.added);
        self.position += 1;
        self.characters += self.decoder.push(tokenizer, id).chars().count();
        Some(Logprob { id, logprob, rank: Some(rank), top, offset })
    }
}
