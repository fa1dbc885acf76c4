//! The one stream of events that all APIs share, and what it adds up to.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use outcore::Piece;

use crate::error::{ApiError, ApiResult, MemoryUse};
use crate::footprint::escaped_length;
use crate::generation_request::{Choices, GenerationRequest};
use crate::outgoing::DeferredLogprobs;
use crate::pool::{Charge, PoolAccount};
use crate::scoring::Scoring;
use crate::{ServerState, new_id, unix_seconds};

/// What a reply and a block hold beside their text, with the JSON values that they become.
const REPLY_BYTES: usize = 1536;
const BLOCK_BYTES: usize = 2048;
/// Text grows in a block, and is copied on its way into a response.
const TEXT_COPIES: usize = 3;

/// A message from the worker to a request's handler.
pub(crate) type Update = Result<ChoiceEvent, ApiError>;

pub(crate) struct ChoiceEvent {
    pub choice: usize,
    pub event: Event,
    pub _charge: Charge,
}

pub(crate) enum Event {
    PromptLogprob(Logprob),
    Logprob(Logprob),
    Piece(Piece),
    Finished(ChoiceOutcome),
}

pub(crate) struct Logprob {
    pub id: u32,
    /// NaN for a prompt's first token, which nothing predicts.
    pub logprob: f32,
    /// Only a prompt's tokens have one.
    pub rank: Option<u32>,
    pub top: Vec<(u32, f32)>,
    /// The characters of the reply before its token, with any echo.
    pub offset: usize,
}

impl Logprob {
    pub fn is_scored(&self) -> bool {
        !self.logprob.is_nan()
    }

    /// The bytes held for a token with `top` alternatives, with its places in lists.
    pub fn bytes(top: usize) -> usize {
        160 + top * size_of::<(u32, f32)>()
    }
}

impl Event {
    /// The bytes that the event holds on its way from the worker.
    pub fn bytes(&self) -> usize {
        let own = match self {
            Self::PromptLogprob(logprob) | Self::Logprob(logprob) => Logprob::bytes(logprob.top.len()),
            Self::Piece(Piece::Reasoning(text) | Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text)) => {
                text.capacity().next_multiple_of(32)
            }
            Self::Piece(Piece::Stop(_)) | Self::Finished(_) => 0,
        };
        size_of::<Update>() + own
    }
}

/// The tokens of all of a request's choices.
pub(crate) struct TokenUsage {
    pub cached_tokens: usize,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

/// How one choice has ended.
#[derive(Clone, Debug)]
pub(crate) struct ChoiceOutcome {
    pub reason: FinishReason,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    pub cached_tokens: usize,
    pub tokens: usize,
    pub reasoning_tokens: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FinishReason {
    End,
    StopString(String),
    Length,
    ContextFull,
}

impl FinishReason {
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    /// A tool call, with the tool's name.
    Call(String),
}

/// A run of pieces of one kind.
pub(crate) struct Block {
    pub kind: BlockKind,
    /// The block's id, without any API's prefix.
    pub id: String,
    /// The block's text, or a call's arguments.
    pub text: String,
    /// The indices of the reply's logprobs that came with this block's text.
    pub logprobs: Range<usize>,
}

/// The output of one choice.
#[derive(Default)]
pub(crate) struct Reply {
    pub blocks: Vec<Block>,
    pub logprobs: Vec<Arc<Logprob>>,
    /// See [`Scoring::listed`].
    pub prompt_logprobs: Vec<Arc<Logprob>>,
    /// How many logprobs a stream has carried.
    sent_logprobs: usize,
    pub outcome: Option<ChoiceOutcome>,
}

/// What has just happened to a reply. All variants but `Finished` are about the reply's last block.
#[derive(Clone, Copy)]
pub(crate) enum ReplyChange<'a> {
    Opened,
    Grew(&'a str),
    Closed,
    Finished,
}

/// The output of all of a request's choices so far.
pub(crate) struct RequestOutput {
    pub state: Arc<ServerState>,
    pub id: String,
    pub created: u64,
    pub model: String,
    /// The tokens of all prompts, each counted once however many choices it has.
    pub prompt_tokens: usize,
    pub choices_per_prompt: usize,
    pub replies: Vec<Reply>,
    pub has_logprobs: bool,
    pub scoring: Scoring,
    shows_reasoning: bool,
    pub deferred: DeferredLogprobs,
    /// The charge for what the replies hold.
    charge: Charge,
}

impl Reply {
    pub fn last(&self) -> &Block {
        self.blocks.last().expect("a change of a block has one")
    }

    pub fn joined(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| &*block.text).collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = (&str, &Block)> {
        self.blocks
            .iter()
            .filter_map(|block| if let BlockKind::Call(name) = &block.kind { Some((&**name, block)) } else { None })
    }

    pub fn reason(&self) -> Option<&FinishReason> {
        self.outcome.as_ref().map(|outcome| &outcome.reason)
    }

    /// The logprobs that have come since the last [`ReplyChange::Grew`].
    pub fn new_logprobs(&self) -> &[Arc<Logprob>] {
        &self.logprobs[self.sent_logprobs..]
    }
}

impl RequestOutput {
    pub fn new(
        state: Arc<ServerState>,
        request: &GenerationRequest,
        choices: &Choices,
        shows_reasoning: bool,
        account: &PoolAccount,
    ) -> ApiResult<Self> {
        let mut output = Self {
            state,
            id: new_id(),
            created: unix_seconds(),
            model: request.model.clone(),
            prompt_tokens: choices.prompt_tokens(),
            choices_per_prompt: request.choices,
            replies: (0..choices.count()).map(|_| Reply::default()).collect(),
            has_logprobs: request.logprobs.is_some(),
            scoring: request.scoring,
            shows_reasoning,
            deferred: DeferredLogprobs::new(),
            charge: account.empty(),
        };
        output.hold(REPLY_BYTES * choices.count()).map(|()| output)
    }

    pub fn is_finished(&self) -> bool {
        self.replies.iter().all(|reply| reply.outcome.is_some())
    }

    /// The counts of all choices together. The cached tokens are among [`Self::prompt_tokens`].
    pub fn usage(&self) -> TokenUsage {
        let sum = |step, count: fn(&ChoiceOutcome) -> usize| {
            self.replies.iter().step_by(step).filter_map(|reply| reply.outcome.as_ref()).map(count).sum()
        };
        TokenUsage {
            cached_tokens: sum(self.choices_per_prompt, |it| it.cached_tokens),
            tokens: sum(1, |it| it.tokens),
            reasoning_tokens: sum(1, |it| it.reasoning_tokens),
        }
    }

    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.state.tokenizer().bytes(id)
    }

    /// Takes an event, and tells `listener` of each change that it makes.
    pub fn add(&mut self, choice: usize, event: Event, listener: &mut dyn FnMut(&Self, ReplyChange)) -> ApiResult<()> {
        let last = self.replies[choice].blocks.last().map(|block| block.kind.clone());
        let (opens, text) = match event {
            Event::PromptLogprob(logprob) => {
                self.hold(self.scoring.lists() * Logprob::bytes(logprob.top.len()))?;
                let logprob = Arc::new(logprob);
                let reply = &mut self.replies[choice];
                reply.logprobs.extend(self.scoring.echoed.map(|_| logprob.clone()));
                reply.prompt_logprobs.extend(self.scoring.listed.map(|_| logprob));
                return Ok(());
            }
            Event::Logprob(logprob) => {
                self.hold(Logprob::bytes(logprob.top.len()))?;
                self.replies[choice].logprobs.push(Arc::new(logprob));
                return Ok(());
            }
            Event::Finished(outcome) => {
                self.replies[choice].outcome = Some(outcome);
                last.into_iter().for_each(|_| listener(self, ReplyChange::Closed));
                listener(self, ReplyChange::Finished);
                return Ok(());
            }
            Event::Piece(Piece::Stop(_)) => return Ok(()),
            Event::Piece(Piece::Reasoning(_)) if !self.shows_reasoning => return Ok(()),
            Event::Piece(Piece::Reasoning(text)) => {
                (Some(BlockKind::Reasoning).filter(|it| last.as_ref() != Some(it)), text)
            }
            Event::Piece(Piece::Text(text)) => (Some(BlockKind::Text).filter(|it| last.as_ref() != Some(it)), text),
            Event::Piece(Piece::Call(name)) => (Some(BlockKind::Call(name)), String::new()),
            Event::Piece(Piece::Arguments(text)) => (None, text),
        };
        self.hold(TEXT_COPIES * escaped_length(&text))?;
        if let Some(kind) = opens {
            self.hold(BLOCK_BYTES + if let BlockKind::Call(name) = &kind { TEXT_COPIES * name.len() } else { 0 })?;
            last.into_iter().for_each(|_| listener(self, ReplyChange::Closed));
            let Reply { blocks, sent_logprobs, .. } = &mut self.replies[choice];
            blocks.push(Block { kind, id: new_id(), text: String::new(), logprobs: *sent_logprobs..*sent_logprobs });
            listener(self, ReplyChange::Opened);
        }
        let Reply { blocks, logprobs, .. } = &mut self.replies[choice];
        if let Some(block) = blocks.last_mut().filter(|_| !text.is_empty()) {
            block.text += &text;
            block.logprobs.end = logprobs.len();
            listener(self, ReplyChange::Grew(&text));
            self.replies[choice].sent_logprobs = self.replies[choice].logprobs.len();
        }
        Ok(())
    }

    fn hold(&mut self, bytes: usize) -> ApiResult<()> {
        self.charge.grow(bytes).map_err(MemoryUse::Reply.error())
    }

    /// Frees the logprobs that a stream has sent and will not repeat. The blocks' ranges then mean nothing.
    pub fn forget_sent_logprobs(&mut self) {
        for reply in self.replies.iter_mut().filter(|reply| reply.sent_logprobs > 0) {
            let sent_logprobs = reply.logprobs.drain(..std::mem::take(&mut reply.sent_logprobs));
            self.charge.shrink(sent_logprobs.map(|logprob| Logprob::bytes(logprob.top.len())).sum());
        }
    }
}
