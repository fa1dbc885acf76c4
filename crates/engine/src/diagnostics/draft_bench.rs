//! Times speculation where no real drafter is at hand.
//!
//! A drafter with random weights is never right. So it runs for its cost, and its guesses are then replaced with ones
//! that are right at an assumed rate. A first answer, without drafts, tells what the right ones are.

use std::collections::BTreeSet;
use std::ops::ControlFlow::Continue;
use std::time::Instant;

use outcore_memory::Bytes;
use outcore_ops::Random;

use super::bench::Bench;
use crate::engine::Engine;
use crate::error::{Error, unless_interrupted, within};
use crate::generate::{Event, Generation, Request, Sampling, Speculation};
use crate::model::Model;
use crate::notice::Notice;
use crate::options::{Draft, Options};
use crate::progress::Progress;
use crate::runner::ModelRunner;
use crate::sequence::SequenceId;
use crate::setup::Setup;
use crate::speculative::{Chain, Drafter, Guess, Verified};

/// What is added to the logits of the ids that an answer is to be drawn from.
const FAVOUR: f32 = 100.0;
/// How many ids those are at most, so that the answer keeps to a few topics.
const FAVOURED: usize = 128;

/// One answer of a [`Bench::with_drafts`].
#[derive(Clone, Debug)]
pub struct DraftBenchRow {
    /// How often a guess was right, if all before it were. It is `None` for the answer without drafts.
    pub assumed_acceptance: Option<f64>,
    pub prefill_tok_s: f64,
    pub decode_tok_s: f64,
    /// Of the untimed tokens too.
    pub speculation: Speculation,
    pub logits_digest: String,
    pub notices: Vec<Notice>,
}

impl Bench {
    /// Answers one prompt of `pp` ids without drafts, and then once for each rate of acceptance, each time in a new
    /// engine that `setup` plans. The first `warm` tokens are not timed, and the next `tg` are. With `tokens`, the answer
    /// is drawn from the first ids that follow the prompt.
    pub fn with_drafts(
        &self,
        rates: &[f64],
        model: &Model,
        options: &Options,
        setup: &dyn Fn(&Options) -> Result<Setup, Error>,
        progress: Progress,
    ) -> Result<Vec<DraftBenchRow>, Error> {
        rates.iter().try_for_each(|&rate| within("--assume-acceptance", rate, 0.0..=1.0))?;
        within("--pp", self.pp, 1..=model.context())?;
        within("--tg", self.tg, 1..=model.context())?;
        within("--warm", self.warm, 0..=model.context())?;
        let request = self.request(model)?;
        let options = Options { disk: Some(Bytes::ZERO), ..options.clone() };
        let no_model = || Error::Draft {
            cause: "--assume-acceptance replaces a draft model's guesses, and there is none".into(),
            way: "use a model with a multi-token block, or give --model-draft".into(),
        };
        if !setup(&options)?.has_draft_model() {
            return Err(no_model());
        }
        let mut plain = setup(&Options { draft: Draft::Off, ..options.clone() })?.load(progress)?;
        let (row, answer) = self.answer(&mut plain, request.clone(), progress)?;
        drop(plain);

        let mut rows = vec![row];
        for &rate in rates {
            let mut engine = setup(&options)?.load(progress)?;
            let answer = answer.tokens.clone();
            let assume = |real| Box::new(Assumed { real, rate, prompt: self.pp, answer, random: Random(1) }) as _;
            if !engine.speculator.as_mut().is_some_and(|speculator| speculator.wrap_model(assume)) {
                return Err(no_model());
            }
            let (row, _) = self.answer(&mut engine, request.clone(), progress)?;
            rows.push(DraftBenchRow { assumed_acceptance: Some(rate), ..row });
        }
        Ok(rows)
    }

    fn request(&self, model: &Model) -> Result<Request, Error> {
        self.tokens.iter().try_for_each(|ids| model.check_prompt(ids, usize::MAX))?;
        let length = self.warm + self.tg + 1;
        let (prompt, favoured): (Vec<u32>, BTreeSet<u32>) = match &self.tokens {
            Some(ids) => {
                let mut ids = ids.iter().copied().cycle();
                (ids.by_ref().take(self.pp).collect(), ids.take(FAVOURED).collect())
            }
            None => {
                let seeded = |index| Random(index as u64).below(model.vocabulary()) as u32;
                ((0..self.pp).map(seeded).collect(), BTreeSet::new())
            }
        };
        Ok(Request {
            max_tokens: Some(length),
            sampling: Sampling { temperature: 1.0, top_k: 40, top_p: 0.95, min_p: 0.0, seed: 1, ..Sampling::default() },
            ignore_eos: true,
            logit_bias: favoured.into_iter().map(|id| (id, FAVOUR)).collect(),
            ..Request::new(prompt)
        })
    }

    fn answer(
        &self,
        engine: &mut Engine,
        request: Request,
        progress: Progress,
    ) -> Result<(DraftBenchRow, Generation), Error> {
        let id = engine.sequence()?;
        let mut times = Vec::new();
        let mut goes_on = Continue(());
        let answer = engine.generate(id, request, &mut |event| {
            times.extend(matches!(event, Event::Token { .. }).then(Instant::now));
            goes_on = progress(1, 1);
            goes_on
        })?;
        unless_interrupted(goes_on)?;
        let timed = times.get(self.warm..).filter(|timed| timed.len() > self.tg);
        let timed = timed.ok_or_else(|| Error::option("--tg", self.tg, "few enough to fit in the context"))?;
        let row = DraftBenchRow {
            assumed_acceptance: None,
            prefill_tok_s: self.pp as f64 / answer.prefill_time.as_secs_f64(),
            decode_tok_s: self.tg as f64 / (timed[self.tg] - timed[0]).as_secs_f64(),
            speculation: answer.speculation,
            logits_digest: answer.logits_digest.clone(),
            notices: engine.take_notices(),
        };
        Ok((row, answer))
    }
}

/// A drafter whose guesses are replaced.
struct Assumed {
    real: Box<dyn Drafter>,
    rate: f64,
    /// The length of the prompt, and the tokens that follow it.
    prompt: usize,
    answer: Vec<u32>,
    random: Random,
}

impl Assumed {
    /// A wrong guess is another token of the answer, so that it chooses experts as a real one would. No guess tells
    /// more of its chances than another.
    fn guess(&mut self, position: usize) -> Guess {
        let right = self.answer[position - self.prompt];
        let mut others = self.answer.iter().cycle().skip(self.random.below(self.answer.len())).take(self.answer.len());
        let wrong = others.find(|&&id| id != right).copied().unwrap_or(u32::from(right == 0));
        let is_right = (self.random.below(1000) as f64) < 1000.0 * self.rate;
        Guess { id: if is_right { right } else { wrong }, kind: Guess::USUAL_KIND }
    }
}

impl Drafter for Assumed {
    fn extend(&mut self, chains: &mut [&mut Chain], target: &mut ModelRunner) -> Result<(), Error> {
        let before: Vec<usize> = chains.iter().map(|chain| chain.guesses.len()).collect();
        self.real.extend(chains, target)?;
        for (chain, before) in chains.iter_mut().zip(before) {
            for index in before..chain.guesses.len() {
                chain.guesses[index] = self.guess(chain.sequence.ids.len() + index);
            }
        }
        Ok(())
    }

    fn learn(&mut self, verified: &Verified, tokens: usize) -> Result<(), Error> {
        self.real.learn(verified, tokens)
    }

    fn restart(&mut self, id: SequenceId) {
        self.real.restart(id);
    }

    fn release(&mut self, id: SequenceId) {
        self.real.release(id);
    }

    fn runner(&mut self) -> &mut ModelRunner {
        self.real.runner()
    }
}
