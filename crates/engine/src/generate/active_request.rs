//! One request, from its prompt to its answer.

use std::borrow::Cow;
use std::ops::Range;
use std::time::{Duration, Instant};

use outcore_ops::Draw;
use outcore_text::{Constraint, Decoder, Grammar, Tokenizer};
use serde::{Deserialize, Serialize};

use super::infill_sampler::InfillSampler;
use super::logits::{Digest, logprobs, rank};
use super::request::{Event, Generation, PromptLogprob, Request, Speculation, Stop};
use super::sampler::Sampling;
use crate::error::Error;
use crate::model::Model;

/// The positions that a sequence must have room for, and those that it could use.
#[derive(Clone, Copy)]
pub(crate) struct Positions {
    pub least: usize,
    pub most: usize,
}

impl Positions {
    pub fn exactly(positions: usize) -> Self {
        Self { least: positions, most: positions }
    }
}

/// What a step has given one sequence: a row of logits after its own tokens, and one after each of its drafts.
pub(crate) struct StepOutput<'a> {
    pub logits: &'a [f32],
    pub drafts: &'a [u32],
}

/// A request in progress. Its `prompt` has moved to the sequence.
pub(crate) struct ActiveRequest {
    request: Request,
    prompt_tokens: usize,
    /// The furthest that its sequence has come. What it finds again, after losing its pages, does not count as cached.
    furthest: usize,
    banned: Vec<u32>,
    constraint: Option<Constraint>,
    decoder: Decoder,
    digest: Digest,
    started: Instant,
    answer: Generation,
    /// `None` while it runs.
    outcome: Option<Result<Stop, Error>>,
}

/// A request in a saved state, beside its sequence's tokens and sampling.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRequest {
    prompt_tokens: usize,
    cached_tokens: usize,
    max_tokens: Option<usize>,
    ignore_eos: bool,
    top_logprobs: usize,
    /// With the bits of each log probability.
    tops: Vec<Vec<(u32, u32)>>,
    digest: Digest,
    stop: Option<Stop>,
    #[serde(default)]
    logprobs: Vec<u32>,
    /// Its source.
    #[serde(default)]
    grammar: Option<String>,
    #[serde(default)]
    logit_bias: Vec<(u32, u32)>,
    #[serde(default)]
    keep_logits: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    scores: Vec<SavedScore>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    end_tokens: Vec<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    infill_sampler: bool,
}

/// A [`PromptLogprob`], with the bits of each log probability.
#[derive(Serialize, Deserialize)]
struct SavedScore {
    logprob: u32,
    rank: u32,
    top: Vec<(u32, u32)>,
}

impl ActiveRequest {
    pub fn new(request: Request, prompt_tokens: usize, cached_tokens: usize, tokenizer: &Tokenizer) -> Self {
        let ids = 0..tokenizer.vocabulary_size() as u32;
        let endless = request.ignore_eos && request.grammar.is_none();
        let ends = ids.filter(|&id| endless && request.ends_at(id, tokenizer));
        Self {
            constraint: request.grammar.as_ref().map(Grammar::start),
            banned: ends.chain(tokenizer.suppressed().iter().copied()).collect(),
            request,
            prompt_tokens,
            furthest: cached_tokens,
            decoder: Decoder::default(),
            digest: Digest::default(),
            started: Instant::now(),
            answer: Generation {
                text: String::new(),
                tokens: Vec::new(),
                top_logprobs: Vec::new(),
                logprobs: Vec::new(),
                prompt_logprobs: Vec::new(),
                logits: Vec::new(),
                stop: Stop::Cancelled,
                cached_tokens,
                logits_digest: String::new(),
                speculation: Speculation::default(),
                prefill_time: Duration::ZERO,
                decode_time: Duration::ZERO,
            },
            outcome: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.outcome.is_none()
    }

    pub fn answer(&self) -> &Generation {
        &self.answer
    }

    /// The positions that it may need.
    pub fn end(&self) -> usize {
        self.prompt_tokens.saturating_add(self.request.max_tokens.map_or(usize::MAX, |most| most.saturating_sub(1)))
    }

    /// What it asks room for, when its sequence has so many `ids`.
    pub fn needs(&self, ids: usize, context: usize) -> Positions {
        let most = self.end().min(context);
        Positions { least: if self.request.max_tokens.is_some() { most } else { ids }, most }
    }

    /// The first position whose logits it still needs, to score the next token of its prompt.
    pub fn first_unscored(&self) -> Option<usize> {
        let scored = self.answer.prompt_logprobs.len();
        (self.request.prompt_logprobs.is_some() && scored + 1 < self.prompt_tokens).then_some(scored)
    }

    /// Scores the prompt in `ids` with the first rows of `logits`. Returns the other rows, or none if it fails.
    pub fn score<'a>(&mut self, mut logits: &'a [f32], vocabulary: usize, ids: &[u32]) -> &'a [f32] {
        while let Some(position) = self.first_unscored()
            && let Some(row) = logits.split_off(..vocabulary)
        {
            let next = ids[position + 1];
            let count = self.request.prompt_logprobs.unwrap_or(0);
            let Some((logprob, mut top)) = logprobs(row, next, count) else {
                self.outcome = Some(Err(Error::NotFinite { position: position + 1 }));
                return &[];
            };
            top.truncate(count);
            self.answer.prompt_logprobs.push(PromptLogprob { logprob, rank: rank(row, next), top });
        }
        logits
    }

    /// Notes that these positions were found, and need no computing.
    pub fn reused(&mut self, positions: Range<usize>) -> Option<Event> {
        let of_prompt = positions.start.max(self.furthest)..positions.end.min(self.prompt_tokens);
        self.answer.cached_tokens = self.prompt_tokens.min(self.answer.cached_tokens + of_prompt.len());
        self.computed(positions.end)
    }

    /// Notes that a step has computed these positions, and so many drafts after them.
    pub fn stepped(&mut self, positions: Range<usize>, drafts: usize) -> Speculation {
        let after_prompt = positions.end.saturating_sub(positions.start.max(self.prompt_tokens));
        let counts = Speculation { drafted: drafts, computed: after_prompt + drafts, ..Speculation::default() };
        self.answer.speculation += counts;
        counts
    }

    /// Notes that the sequence has been computed up to `done`.
    pub fn computed(&mut self, done: usize) -> Option<Event> {
        self.furthest = self.furthest.max(done);
        (done <= self.prompt_tokens && !self.decodes()).then(|| {
            self.answer.prefill_time = self.started.elapsed();
            Event::Prefill { done, total: self.prompt_tokens }
        })
    }

    pub fn decodes(&self) -> bool {
        !self.answer.tokens.is_empty()
    }

    /// What it would likely pick, if these were the model's logits.
    pub fn guess(&self, logits: &[f32], ids: &[u32]) -> Option<u32> {
        self.request.sampling.pick(&self.biased(logits), ids, &self.banned)
    }

    /// The same for each of the next `count` tokens, as far as a drafter's shortlist has them.
    pub fn draws(&self, count: usize, ids: &[u32]) -> Vec<Draw> {
        self.request.sampling.draws(count, ids, &self.request.logit_bias, &self.banned)
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    /// How many of these ids its grammar allows next.
    pub fn allowed(&mut self, ids: &[u32]) -> usize {
        self.constraint.as_mut().map_or(ids.len(), |constraint| constraint.allowed(ids))
    }

    /// Goes on from the logits after all of `ids`, and then from those after each of the `drafts` for as long as it picks
    /// the same.
    pub fn check(
        &mut self,
        StepOutput { logits, drafts }: StepOutput,
        ids: &mut Vec<u32>,
        tokenizer: &Tokenizer,
        context: usize,
        events: &mut Vec<Event>,
    ) -> Speculation {
        let known = ids.len();
        let decodes = self.decodes();
        let mut accepted = 0;
        for row in logits.chunks(logits.len() / (1 + drafts.len())) {
            // A grammar may have forced the token after this draft.
            if ids.len() == known + accepted {
                events.extend(self.advance(row, ids, tokenizer, context));
            }
            if !self.is_running() || drafts.get(accepted) != Some(&ids[known + accepted]) {
                break;
            }
            accepted += 1;
        }
        let counts = Speculation { accepted, passes: decodes.into(), ..Speculation::default() };
        self.answer.speculation += counts;
        counts
    }

    /// Picks the token that follows `ids`, and adds it to them, with those that the grammar then forces.
    fn advance(&mut self, logits: &[f32], ids: &mut Vec<u32>, tokenizer: &Tokenizer, context: usize) -> Vec<Event> {
        if self.request.keep_logits {
            logits.clone_into(&mut self.answer.logits);
        }
        if self.request.max_tokens == Some(0) {
            (self.outcome, self.answer.stop) = (Some(Ok(Stop::Length)), Stop::Length);
            return Vec::new();
        }
        let next = self.pick(logits, ids, tokenizer).map_err(|error| self.outcome = Some(Err(error)));
        let reported = self.request.top_logprobs;
        let mut events = Vec::new();
        for id in next.unwrap_or_default() {
            if events.is_empty() {
                self.digest.add(logits);
            }
            if reported > 0 {
                let drawn = events.is_empty().then(|| logprobs(logits, id, reported)).flatten();
                let (own, top) = drawn.unwrap_or((0.0, vec![(id, 0.0)]));
                self.answer.logprobs.push(own);
                self.answer.top_logprobs.push(top);
            }
            ids.push(id);
            let stops = [
                (self.request.ends_at(id, tokenizer), Stop::End),
                (self.request.max_tokens == Some(self.answer.tokens.len() + 1), Stop::Length),
                (ids.len() >= context, Stop::ContextFull),
            ];
            let stop = stops.into_iter().find_map(|(reached, stop)| reached.then_some(stop));
            events.push(Event::Token { id, text: self.record(id, stop, tokenizer) });
            if stop.is_some() {
                break;
            }
        }
        events
    }

    /// A drafter may have fewer logits than the model.
    fn biased<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut biased = Cow::Borrowed(logits);
        for &(id, bias) in self.request.logit_bias.iter().filter(|&&(id, _)| (id as usize) < logits.len()) {
            biased.to_mut()[id as usize] += bias;
        }
        biased
    }

    /// The token that is drawn, and then the forced ones.
    fn pick(&mut self, logits: &[f32], ids: &[u32], tokenizer: &Tokenizer) -> Result<Vec<u32>, Error> {
        let mut logits = self.biased(logits);
        if let Some(constraint) = &mut self.constraint {
            constraint.mask(logits.to_mut())?;
        }
        let id = match self.request.infill_sampler {
            true => self.pick_infill(&logits, ids, tokenizer),
            false => self.request.sampling.pick(&logits, ids, &self.banned),
        };
        let mut next = vec![id.ok_or(Error::NotFinite { position: ids.len() })?];
        if let Some(constraint) = self.constraint.as_mut().filter(|_| !tokenizer.is_end(next[0])) {
            constraint.accept(&next)?;
            next.extend(constraint.take_forced()?);
        }
        Ok(next)
    }

    fn pick_infill(&self, logits: &[f32], ids: &[u32], tokenizer: &Tokenizer) -> Option<u32> {
        let is_end = |id| self.request.ends_at(id, tokenizer);
        // A grammar has masked the ends that it does not allow.
        let can_end = |&id: &u32| is_end(id) && logits[id as usize].is_finite() && !self.banned.contains(&id);
        let infill = InfillSampler {
            is_end: &is_end,
            text: &|id| if is_end(id) || tokenizer.is_control(id) { &[] } else { tokenizer.bytes(id) },
            end: &|| (0..logits.len() as u32).find(can_end),
        };
        self.request.sampling.pick_infill(logits, ids, &self.banned, &infill)
    }

    /// Adds a token to the answer, and returns its text.
    fn record(&mut self, id: u32, stop: Option<Stop>, tokenizer: &Tokenizer) -> String {
        self.answer.tokens.push(id);
        let mut text = if stop == Some(Stop::End) { String::new() } else { self.decoder.push(tokenizer, id) };
        if stop.is_some() {
            text += &std::mem::take(&mut self.decoder).finish();
        }
        (self.outcome, self.answer.stop) = (stop.map(Ok), stop.unwrap_or(Stop::Cancelled));
        self.answer.text += &text;
        self.answer.decode_time = self.started.elapsed().saturating_sub(self.answer.prefill_time);
        text
    }

    /// A request that has failed is not saved.
    pub fn save(&self) -> Option<SavedRequest> {
        let Request { max_tokens, ignore_eos, top_logprobs, keep_logits, prompt_logprobs, infill_sampler, .. } =
            self.request;
        let bits = |top: &Vec<(u32, f32)>| top.iter().map(|&(id, logprob)| (id, logprob.to_bits())).collect();
        let score =
            |it: &PromptLogprob| SavedScore { logprob: it.logprob.to_bits(), rank: it.rank, top: bits(&it.top) };
        Some(SavedRequest {
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.answer.cached_tokens,
            max_tokens,
            ignore_eos,
            top_logprobs,
            tops: self.answer.top_logprobs.iter().map(bits).collect(),
            digest: self.digest,
            logprobs: self.answer.logprobs.iter().map(|logprob| logprob.to_bits()).collect(),
            grammar: self.request.grammar.as_ref().map(|grammar| grammar.source().into()),
            logit_bias: bits(&self.request.logit_bias),
            keep_logits,
            prompt_logprobs,
            scores: self.answer.prompt_logprobs.iter().map(score).collect(),
            end_tokens: self.request.end_tokens.clone(),
            infill_sampler,
            stop: self.outcome.as_ref().map(|outcome| outcome.as_ref().copied()).transpose().ok()?,
        })
    }

    /// Gives `None` if the request cannot be that of a sequence with these ids, of which so many are `computed`.
    pub fn restore(
        saved: SavedRequest,
        sampling: Sampling,
        ids: &[u32],
        computed: usize,
        model: &Model,
    ) -> Option<Self> {
        let SavedRequest { prompt_tokens, cached_tokens, max_tokens, ignore_eos, top_logprobs, digest, stop, .. } =
            saved;
        let floats = |top: Vec<(u32, u32)>| top.into_iter().map(|(id, bits)| (id, f32::from_bits(bits))).collect();
        let tokenizer = model.tokenizer().ok()?;
        let logit_bias = floats(saved.logit_bias);
        let grammar = saved.grammar.map(|source| Grammar::lark(tokenizer, &source)).transpose().ok()?;
        let keep_logits = saved.keep_logits;
        let request = Request {
            max_tokens,
            sampling,
            ignore_eos,
            top_logprobs,
            grammar,
            logit_bias,
            keep_logits,
            prompt_logprobs: saved.prompt_logprobs,
            end_tokens: saved.end_tokens,
            infill_sampler: saved.infill_sampler,
            ..Request::new(Vec::new())
        };
        request.check(model).ok()?;
        let mut active = Self::new(request, prompt_tokens, cached_tokens, tokenizer);
        let answer = ids.get(prompt_tokens..)?;
        for (count, &id) in (1..).zip(answer) {
            active.record(id, stop.filter(|_| count == answer.len()), tokenizer);
        }
        if let Some(constraint) = active.constraint.as_mut().filter(|_| stop.is_none() && !answer.is_empty()) {
            constraint.accept(answer).ok()?;
        }
        active.answer.logprobs = saved.logprobs.into_iter().map(f32::from_bits).collect();
        active.answer.top_logprobs = saved.tops.into_iter().map(floats).collect();
        let score =
            |it: SavedScore| PromptLogprob { logprob: f32::from_bits(it.logprob), rank: it.rank, top: floats(it.top) };
        active.answer.prompt_logprobs = saved.scores.into_iter().map(score).collect();
        active.digest = digest;
        active.outcome = stop.map(Ok);
        let can_go_on = computed < ids.len() && ids.len() <= active.end();
        let can_score = active.first_unscored().is_none_or(|first| answer.is_empty() && computed <= first);
        (cached_tokens <= prompt_tokens && can_score && (stop.is_some() || can_go_on)).then_some(active)
    }

    pub fn finish(self) -> Result<Generation, Error> {
        let stop = self.outcome.unwrap_or(Ok(Stop::Cancelled))?;
        Ok(Generation { stop, logits_digest: self.digest.text(), ..self.answer })
    }
}
