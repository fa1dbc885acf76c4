//! The one stream of events that all APIs share, and what it adds up to.

use std::ops::Range;
use std::sync::Arc;

use outcore::Piece;

use crate::error::Failure;
use crate::{Shared, new_id, unix_seconds};

/// From the worker, about the choice with this index.
pub(crate) type Update = Result<(usize, Event), Failure>;

pub(crate) enum Event {
    Logprob(Logprob),
    Piece(Piece),
    Finished(Outcome),
}

pub(crate) struct Logprob {
    pub id: u32,
    pub logprob: f32,
    pub best: Vec<(u32, f32)>,
    /// The characters of the reply before its token.
    pub offset: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub reason: Reason,
    pub cached_tokens: usize,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Reason {
    #[default]
    End,
    StopString(String),
    Length,
    ContextFull,
}

impl Reason {
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    /// With the tool's name.
    Call(String),
}

/// A run of pieces of one kind.
pub(crate) struct Block {
    pub kind: Kind,
    /// Without any API's prefix.
    pub id: String,
    /// A call's are its arguments.
    pub text: String,
    /// Those of its reply's that came with its text.
    pub logprobs: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Reply {
    pub blocks: Vec<Block>,
    pub logprobs: Vec<Logprob>,
    /// How many of those a stream has carried.
    sent: usize,
    pub outcome: Option<Outcome>,
}

/// What has just happened to a reply. All but the last are of its last block.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
    Finished,
}

pub(crate) struct Answer {
    pub shared: Arc<Shared>,
    pub id: String,
    pub created: u64,
    pub model: String,
    /// Of each prompt once, however many choices it has.
    pub prompt_tokens: usize,
    pub choices_each: usize,
    pub replies: Vec<Reply>,
    pub has_logprobs: bool,
    pub shows_reasoning: bool,
}

impl Reply {
    pub fn last(&self) -> &Block {
        self.blocks.last().expect("a change of a block has one")
    }

    pub fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = (&str, &Block)> {
        self.blocks
            .iter()
            .filter_map(|block| if let Kind::Call(name) = &block.kind { Some((&**name, block)) } else { None })
    }

    pub fn reason(&self) -> Option<&Reason> {
        self.outcome.as_ref().map(|outcome| &outcome.reason)
    }

    /// Those that have come since the last [`Change::Grew`].
    pub fn new_logprobs(&self) -> &[Logprob] {
        &self.logprobs[self.sent..]
    }
}

impl Answer {
    pub fn new(shared: Arc<Shared>, model: String, prompt_tokens: usize, [choices, choices_each]: [usize; 2]) -> Self {
        let (id, created, replies) = (new_id(), unix_seconds(), (0..choices).map(|_| Reply::default()).collect());
        Self {
            shared,
            id,
            created,
            model,
            prompt_tokens,
            choices_each,
            replies,
            has_logprobs: false,
            shows_reasoning: true,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.replies.iter().all(|reply| reply.outcome.is_some())
    }

    /// The counts of all choices together. The cached tokens are among [`Self::prompt_tokens`].
    pub fn usage(&self) -> Outcome {
        let sum = |step, count: fn(&Outcome) -> usize| {
            self.replies.iter().step_by(step).filter_map(|reply| reply.outcome.as_ref()).map(count).sum()
        };
        Outcome {
            cached_tokens: sum(self.choices_each, |it| it.cached_tokens),
            tokens: sum(1, |it| it.tokens),
            reasoning_tokens: sum(1, |it| it.reasoning_tokens),
            ..Outcome::default()
        }
    }

    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.shared.tokenizer().bytes(id)
    }

    /// Takes an event, and tells `listener` of each change that it makes.
    pub fn add(&mut self, choice: usize, event: Event, listener: &mut dyn FnMut(&Self, Change)) {
        let last = self.replies[choice].blocks.last().map(|block| block.kind.clone());
        let (opens, text) = match event {
            Event::Logprob(logprob) => return self.replies[choice].logprobs.push(logprob),
            Event::Finished(outcome) => {
                self.replies[choice].outcome = Some(outcome);
                last.into_iter().for_each(|_| listener(self, Change::Closed));
                return listener(self, Change::Finished);
            }
            Event::Piece(Piece::Stop(_)) => return,
            Event::Piece(Piece::Reasoning(_)) if !self.shows_reasoning => return,
            Event::Piece(Piece::Reasoning(text)) => {
                (Some(Kind::Reasoning).filter(|it| last.as_ref() != Some(it)), text)
            }
            Event::Piece(Piece::Text(text)) => (Some(Kind::Text).filter(|it| last.as_ref() != Some(it)), text),
            Event::Piece(Piece::Call(name)) => (Some(Kind::Call(name)), String::new()),
            Event::Piece(Piece::Arguments(text)) => (None, text),
        };
        if let Some(kind) = opens {
            last.into_iter().for_each(|_| listener(self, Change::Closed));
            let Reply { blocks, sent, .. } = &mut self.replies[choice];
            blocks.push(Block { kind, id: new_id(), text: String::new(), logprobs: *sent..*sent });
            listener(self, Change::Opened);
        }
        let Reply { blocks, logprobs, .. } = &mut self.replies[choice];
        if let Some(block) = blocks.last_mut().filter(|_| !text.is_empty()) {
            block.text += &text;
            block.logprobs.end = logprobs.len();
            listener(self, Change::Grew(&text));
            self.replies[choice].sent = self.replies[choice].logprobs.len();
        }
    }
}
