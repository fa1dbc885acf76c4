//! Has the drafters guess before a step, for as long as the length policy expects that to pay, and tells them the outcome.
//!
//! N-grams cost nothing, so they always guess. A draft model guesses for the sequences whose n-grams promise less than it
//! does, and where the two agree, the n-grams' chain goes on from its last guess.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outcore_ops::layout::PAGE;

use super::acceptance::{Acceptance, PRIORS};
use super::draft_model::DraftRunner;
use super::drafter::{Chain, Drafter, Guess, Verified};
use super::length_policy::{Batch, DraftLengthPolicy, Outlook};
use super::model_drafter::ModelDrafter;
use super::ngram::Ngram;
use crate::error::{Error, cause_of};
use crate::generate::ActiveRequest;
use crate::kv::is_crowded_out;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::sequence::{Sequence, SequenceId};

/// What a step has before any drafts join it.
#[derive(Clone, Copy)]
pub(crate) struct StepSize {
    pub tokens: usize,
    pub outputs: usize,
    pub only_decodes: bool,
}

/// Each drafter's guesses for a sequence's last step, and the drafts that the step checked.
#[derive(Default)]
struct Drafts {
    of_ngrams: Vec<Guess>,
    of_model: Vec<Guess>,
    checked: Vec<u32>,
}

impl Drafts {
    /// The n-grams' guesses after the draft model's, if those are their first.
    fn ngram_tail(&self) -> &[Guess] {
        let agree = self.of_model.iter().zip(&self.of_ngrams).all(|(model, ngram)| model.id == ngram.id);
        self.of_ngrams.get(self.of_model.len()..).filter(|_| agree).unwrap_or_default()
    }
}

pub(crate) struct Speculator {
    /// `None` where the draft model guesses alone.
    ngrams: Option<Ngram>,
    ngram_acceptance: Acceptance,
    model: Option<ModelDrafter>,
    /// Whether a draft model has failed, and the target has yet to take up its memory.
    has_freed_memory: bool,
    policy: DraftLengthPolicy,
    /// The fewest and the most drafts for one sequence in a step, from the options.
    least: usize,
    most: usize,
    drafts: BTreeMap<SequenceId, Drafts>,
    pub notices: Vec<Notice>,
}

impl Speculator {
    /// A draft model must have been loaded.
    pub fn new(target: &ModelRunner, draft: Option<DraftRunner>) -> Result<Self, Error> {
        Ok(Self {
            ngrams: target.options.draft.takes_ngrams().then(Ngram::default),
            ngram_acceptance: Acceptance::new(PRIORS),
            model: draft.map(|draft| ModelDrafter::new(draft, target)).transpose()?,
            has_freed_memory: false,
            policy: DraftLengthPolicy::default(),
            least: target.options.draft_min,
            most: target.options.draft_max,
            drafts: BTreeMap::new(),
            notices: Vec::new(),
        })
    }

    /// The drafts that a sequence's step is to check, or has last checked.
    pub fn drafts(&self, id: SequenceId) -> &[u32] {
        self.drafts.get(&id).map_or(&[], |drafts| &drafts.checked)
    }

    /// Comes before each step that a sequence is in.
    pub fn clear_drafts(&mut self, id: SequenceId) {
        self.drafts.remove(&id);
    }

    /// Makes the drafts for the sequences that decode in a step.
    pub fn draft<'a>(
        &mut self,
        sequences: impl Iterator<Item = (SequenceId, &'a mut Sequence)>,
        step: StepSize,
        target: &mut ModelRunner,
    ) {
        let room = target.room_for_drafts(step.tokens, step.outputs);
        let chain = |(id, sequence): (SequenceId, &'a mut Sequence)| {
            let end = sequence.request.as_ref().map_or(0, ActiveRequest::end).min(sequence.end() - 1);
            let end = end.min(sequence.pages.kv.room() * PAGE);
            let end = end.min(sequence.computed.saturating_add(sequence.origin.state.most_undone()));
            let most = self.most.min(room).min(end.saturating_sub(sequence.ids.len()));
            Chain { id, most, wanted: 0, sequence, guesses: Vec::new() }
        };
        let mut chains: Vec<Chain> = sequences.map(chain).collect();
        if chains.is_empty() {
            return;
        }
        let batch = Batch { sequences: chains.len(), tokens: step.tokens, room, has_prompt: !step.only_decodes };
        let least = self.least.min(room / chains.len());

        let mut drafts: Vec<Drafts> = chains.iter_mut().map(|chain| self.look_up(chain)).collect();
        let spent = self.ask_model(&mut chains, &mut drafts, batch, least, target).unwrap_or_else(|error| {
            // The step itself is about to wait for the same room on disk.
            if !is_crowded_out(&error) {
                self.give_up(&error);
            }
            drafts.iter_mut().for_each(|drafts| drafts.of_model.clear());
            0.0
        });
        let outlooks: Vec<Outlook> = drafts.iter().map(|drafts| self.outlook(drafts, 0)).collect();
        let lengths = self.policy.lengths(batch, &outlooks, spent);
        let mut spare = room - least * chains.len();
        for ((chain, mut drafts), length) in chains.into_iter().zip(drafts).zip(lengths) {
            let more = length.saturating_sub(least).min(spare);
            spare -= more;
            let guesses = drafts.of_model.iter().chain(drafts.ngram_tail());
            drafts.checked = guesses.take(least + more).map(|guess| guess.id).collect();
            self.drafts.insert(chain.id, drafts);
        }
    }

    /// Finds the n-grams' guesses, and closes the chain to the draft model if they are at least as likely as its own.
    fn look_up(&mut self, chain: &mut Chain) -> Drafts {
        let Some(ngrams) = &mut self.ngrams else { return Drafts::default() };
        let mut of_ngrams = ngrams.guesses(chain.id, &chain.sequence.ids, chain.most);
        of_ngrams.truncate(chain.allowed(&of_ngrams.iter().map(|guess| guess.id).collect::<Vec<_>>()));
        let to_beat = self.model.as_ref().map_or(0.0, |model| model.acceptance.overall());
        if of_ngrams.first().is_some_and(|guess| self.ngram_acceptance.of(guess.kind) >= to_beat) {
            chain.close();
        }
        Drafts { of_ngrams, ..Drafts::default() }
    }

    /// Has the draft model extend the open chains, to `least` guesses and then while more promise to pay. Returns the
    /// seconds that this is expected to take.
    fn ask_model(
        &mut self,
        chains: &mut [Chain],
        drafts: &mut [Drafts],
        batch: Batch,
        least: usize,
        target: &mut ModelRunner,
    ) -> Result<f64, Error> {
        let mut spent = 0.0;
        let mut depth = 0;
        while self.model.as_ref().is_some_and(ModelDrafter::is_working) && chains.iter().any(Chain::is_open) {
            let outlook = |(chain, drafts): (&Chain, &Drafts)| self.outlook(drafts, chain.room());
            let outlooks: Vec<Outlook> = chains.iter().zip(&*drafts).map(outlook).collect();
            let wish = self.policy.wish(batch, &outlooks, spent);
            let model = self.model.as_mut().expect("it is working");
            // A user who asks for drafts whatever they cost wants no rest.
            let is_judged = depth == 0 && self.least == 0;
            if is_judged {
                model.expected_speedup = wish.speedup;
            }
            let more = wish.guesses.max(least.saturating_sub(depth));
            if more == 0 {
                break;
            }
            let mut open: Vec<&mut Chain> = chains.iter_mut().filter(|chain| chain.is_open()).collect();
            open.iter_mut().for_each(|chain| chain.wanted = chain.most.min(chain.guesses.len() + more));
            let started = Instant::now();
            model.drafter.extend(&mut open, target)?;
            let mut gained = 0;
            for (chain, drafts) in chains.iter().zip(&mut *drafts) {
                gained = gained.max(chain.guesses.len() - drafts.of_model.len());
                drafts.of_model.clone_from(&chain.guesses);
            }
            if is_judged && gained == 0 {
                model.expected_speedup = Some(1.0);
            }
            spent += self.policy.drafted(gained, started.elapsed().as_secs_f64());
            depth += gained.max(1);
        }
        Ok(spent)
    }

    /// The outlook of a sequence for which the draft model could still make so many guesses.
    fn outlook(&self, drafts: &Drafts, more: usize) -> Outlook {
        let model = self.model.as_ref().map(|model| &model.acceptance);
        let of_model = model.into_iter().flat_map(|model| drafts.of_model.iter().map(|guess| model.of(guess.kind)));
        let tail = if more == 0 { drafts.ngram_tail() } else { &[] };
        let of_ngrams = tail.iter().map(|guess| self.ngram_acceptance.of(guess.kind));
        Outlook {
            rates: of_model.chain(of_ngrams).collect(),
            more,
            rate_of_more: model.map_or(0.0, Acceptance::overall),
        }
    }

    /// Comes after each step, with the time that the target took for so many tokens.
    pub fn timed(&mut self, tokens: usize, time: Duration, only_decodes: bool, target: &ModelRunner) {
        let seconds = time.as_secs_f64();
        if !only_decodes {
            return self.policy.prompted(tokens, seconds);
        }
        self.policy.stepped(tokens, seconds);
        self.ngram_acceptance.age();
        self.model.iter_mut().for_each(|model| model.stepped(seconds, target));
    }

    /// Comes after each step. `known` is how many tokens the sequence had before it.
    pub fn learn(&mut self, verified: &Verified, known: usize, ubatch: usize) {
        let truth = &verified.sequence.ids[known..];
        let drafts = self.drafts.get(&verified.id);
        drafts.into_iter().for_each(|drafts| judge(&drafts.of_ngrams, truth, &mut self.ngram_acceptance));
        let Some(model) = self.model.as_mut().filter(|model| model.is_working()) else { return };
        drafts.into_iter().for_each(|drafts| judge(&drafts.of_model, truth, &mut model.acceptance));
        if let Err(error) = model.drafter.learn(verified, 2 * ubatch) {
            self.give_up(&error);
        }
    }

    /// Has the draft model rest or work again, as its policy says. That changes the target's layout, so it comes before a
    /// step is scheduled.
    pub fn trade_memory(&mut self, sequences: impl Iterator<Item = SequenceId>, target: &mut ModelRunner) {
        if std::mem::take(&mut self.has_freed_memory) {
            target.take_up_spare_memory();
        }
        let Some(model) = &mut self.model else { return };
        match model.follow_policy(sequences, target) {
            Ok(notice) => self.notices.extend(notice),
            Err(error) => self.give_up(&error),
        }
    }

    /// Has the draft model give up its memory, which the target cannot do without. Returns false if it has none.
    pub fn make_way(&mut self, sequences: impl Iterator<Item = SequenceId>) -> bool {
        let Some(model) = self.model.as_mut().filter(|model| model.is_working()) else { return false };
        match model.make_way(sequences) {
            Ok(()) => self.notices.push(Notice::DrafterLacksMemory),
            Err(error) => self.give_up(&error),
        }
        true
    }

    /// Comes when a sequence gets a request.
    pub fn restart(&mut self, id: SequenceId) {
        self.clear_drafts(id);
        self.ngrams.iter_mut().for_each(|ngrams| ngrams.forget(id));
        self.model.iter_mut().for_each(|model| model.drafter.restart(id));
    }

    /// What a draft model has computed for the sequence stays cached.
    pub fn release(&mut self, id: SequenceId) {
        self.clear_drafts(id);
        self.ngrams.iter_mut().for_each(|ngrams| ngrams.forget(id));
        self.model.iter_mut().for_each(|model| model.drafter.release(id));
    }

    pub fn runner(&mut self) -> Option<&mut ModelRunner> {
        Some(self.model.as_mut()?.drafter.runner())
    }

    /// The runner of a draft model that is not resting.
    pub fn working_runner(&mut self) -> Option<&mut ModelRunner> {
        Some(self.model.as_mut().filter(|model| model.is_working())?.drafter.runner())
    }

    /// For a benchmark: puts a wrapper round the draft model, and has nothing else guess. Returns false if there is none.
    pub fn wrap_model(&mut self, wrap: impl FnOnce(Box<dyn Drafter>) -> Box<dyn Drafter>) -> bool {
        self.ngrams = None;
        self.model = self.model.take().map(|model| model.wrapped(wrap));
        self.model.is_some()
    }

    /// A drafter's failure is no request's. Its lease goes back to the runtime.
    pub fn give_up(&mut self, error: &Error) {
        self.notices.push(Notice::DrafterFailed { cause: cause_of(error) });
        self.model = None;
        self.has_freed_memory = true;
        self.ngrams.get_or_insert_default();
    }
}

/// Judges guesses up to the first that is wrong.
fn judge(guesses: &[Guess], truth: &[u32], acceptance: &mut Acceptance) {
    for (guess, &id) in guesses.iter().zip(truth) {
        acceptance.judged(guess.kind, guess.id == id);
        if guess.id != id {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow::Continue;

    use super::super::rest_policy::RestPolicy;
    use crate::{Account, Bytes, Device, Draft, Engine, Model, Options, Request, Setup};

    /// The weights on disk, and the draft model's memory as the plan has it.
    fn memory(engine: &Engine) -> [Bytes; 2] {
        let drafter = engine.plan().accounts.iter().filter(|entry| entry.account == Account::Drafter);
        [engine.plan().on_disk, drafter.map(|entry| entry.bytes).sum()]
    }

    #[test]
    fn memory_goes_to_the_target_and_back_in_the_middle_of_an_answer_and_across_a_sleep() {
        let model = Model::open(&outcore_test_models::tiny("qwen35")).unwrap();
        let roomy = Options { device: Device::Cpu, draft: Draft::Mtp, context: Some(128), ..Options::default() };
        let least = Setup::new(&model, &roomy).unwrap().plan().minimum_bytes.ram;
        let tight = Options { ram: Some(least + Bytes(64 << 10)), ..roomy.clone() };
        let [digest, expected] = [tight, Options { draft: Draft::Off, ..roomy }].map(|options| {
            let mut engine = Setup::new(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
            let id = engine.sequence().unwrap();
            engine.submit(id, Request { max_tokens: Some(60), ignore_eos: true, ..Request::new(vec![7; 9]) }).unwrap();
            engine.step().unwrap();
            let working = memory(&engine);
            for round in 0..6 {
                let Some(drafter) = engine.speculator.as_mut().and_then(|it| it.model.as_mut()) else { continue };
                let rests = round % 2 == 0;
                drafter.rest_policy = if rests { RestPolicy::Resting { seconds: 1e9 } } else { RestPolicy::default() };
                engine.step().unwrap();
                if round > 3 {
                    engine.sleep().unwrap();
                }
                engine.step().unwrap();
                let now = memory(&engine);
                assert!(
                    if rests { now[0] < working[0] && now[1] < working[1] } else { now == working },
                    "{round}: {now:?} after {working:?}"
                );
            }
            assert_eq!(working[1] > Bytes::ZERO, engine.speculator.as_ref().is_some_and(|it| it.model.is_some()));
            while engine.is_running(id) {
                engine.step().unwrap();
            }
            engine.finish(id).unwrap().logits_digest
        });
        assert_eq!(digest, expected);
    }
}
