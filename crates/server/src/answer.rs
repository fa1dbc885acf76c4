//! The one stream of events that all APIs share, and what it adds up to.

use std::ops::Range;
use std::sync::Arc;

use outcore::Piece;

use crate::error::{Failure, Need};
use crate::field::Read;
use crate::footprint::escaped_length;
use crate::order::{Choices, Order};
use crate::outgoing::Deferred;
use crate::pool::{Account, Charge};
use crate::{Shared, new_id, unix_seconds};

/// What a reply and a block hold beside their text, with the JSON values that they become.
const REPLY_BYTES: usize = 1536;
const BLOCK_BYTES: usize = 2048;
/// Text grows in a block, and is copied on its way into a response.
const TEXT_COPIES: usize = 3;

/// From the worker.
pub(crate) type Update = Result<Sent, Failure>;

pub(crate) struct Sent {
    pub choice: usize,
    pub event: Event,
    pub _charge: Charge,
}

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

impl Logprob {
    /// What is held for a token with so many of the `best`, with its places in lists.
    pub fn bytes(best: usize) -> usize {
        160 + best * size_of::<(u32, f32)>()
    }
}

impl Event {
    /// What it holds on its way from the worker.
    pub fn bytes(&self) -> usize {
        let own = match self {
            Self::Logprob(logprob) => Logprob::bytes(logprob.best.len()),
            Self::Piece(Piece::Reasoning(text) | Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text)) => {
                text.capacity().next_multiple_of(32)
            }
            Self::Piece(Piece::Stop(_)) | Self::Finished(_) => 0,
        };
        size_of::<Update>() + own
    }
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
    pub logprobs: Vec<Arc<Logprob>>,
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
    shows_reasoning: bool,
    pub deferred: Deferred,
    /// What the replies hold.
    charge: Charge,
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
    pub fn new_logprobs(&self) -> &[Arc<Logprob>] {
        &self.logprobs[self.sent..]
    }
}

impl Answer {
    pub fn new(
        shared: Arc<Shared>,
        order: &Order,
        choices: &Choices,
        shows_reasoning: bool,
        account: &Account,
    ) -> Read<Self> {
        let mut answer = Self {
            shared,
            id: new_id(),
            created: unix_seconds(),
            model: order.model.clone(),
            prompt_tokens: choices.prompt_tokens(),
            choices_each: order.choices,
            replies: (0..choices.count()).map(|_| Reply::default()).collect(),
            has_logprobs: order.logprobs.is_some(),
            shows_reasoning,
            deferred: Deferred::new(),
            charge: account.empty(),
        };
        answer.hold(REPLY_BYTES * choices.count()).map(|()| answer)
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
    pub fn add(&mut self, choice: usize, event: Event, listener: &mut dyn FnMut(&Self, Change)) -> Read<()> {
        let last = self.replies[choice].blocks.last().map(|block| block.kind.clone());
        let (opens, text) = match event {
            Event::Logprob(logprob) => {
                self.hold(Logprob::bytes(logprob.best.len()))?;
                self.replies[choice].logprobs.push(Arc::new(logprob));
                return Ok(());
            }
            Event::Finished(outcome) => {
                self.replies[choice].outcome = Some(outcome);
                last.into_iter().for_each(|_| listener(self, Change::Closed));
                listener(self, Change::Finished);
                return Ok(());
            }
            Event::Piece(Piece::Stop(_)) => return Ok(()),
            Event::Piece(Piece::Reasoning(_)) if !self.shows_reasoning => return Ok(()),
            Event::Piece(Piece::Reasoning(text)) => {
                (Some(Kind::Reasoning).filter(|it| last.as_ref() != Some(it)), text)
            }
            Event::Piece(Piece::Text(text)) => (Some(Kind::Text).filter(|it| last.as_ref() != Some(it)), text),
            Event::Piece(Piece::Call(name)) => (Some(Kind::Call(name)), String::new()),
            Event::Piece(Piece::Arguments(text)) => (None, text),
        };
        self.hold(TEXT_COPIES * escaped_length(&text))?;
        if let Some(kind) = opens {
            self.hold(BLOCK_BYTES + if let Kind::Call(name) = &kind { TEXT_COPIES * name.len() } else { 0 })?;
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
        Ok(())
    }

    fn hold(&mut self, bytes: usize) -> Read<()> {
        self.charge.grow(bytes).map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))
    }

    /// For a stream that will not repeat them. The blocks' ranges then mean nothing.
    pub fn forget_sent_logprobs(&mut self) {
        for reply in self.replies.iter_mut().filter(|reply| reply.sent > 0) {
            let sent = reply.logprobs.drain(..std::mem::take(&mut reply.sent));
            self.charge.shrink(sent.map(|logprob| Logprob::bytes(logprob.best.len())).sum());
        }
    }
}
