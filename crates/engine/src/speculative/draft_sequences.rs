//! Drafts with a model that has KV of its own: a smaller model, a multi-token block, EAGLE-3 or DFlash.
//!
//! Each of the target's sequences has a [`DraftSequence`] in the draft model's pool. Those share and cache their pages as
//! the target's do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use outcore_memory::Bytes;
use outcore_ops::layout::PAGE;

use super::draft_model::{DraftKind, DraftRunner, MOST_BEHIND, MOST_PENDING};
use super::draft_sequence::{DraftRun, DraftSequence, Pattern, StateReader};
use super::draft_vocabulary::DraftVocabulary;
use super::drafter::{Chain, Drafter, Verified};
use super::gaps::{Gap, RecentGaps};
use super::state_input::StateInput;
use crate::error::Error;
use crate::generate::Positions;
use crate::kv::Purpose;
use crate::model::Model;
use crate::notice::Notice;
use crate::runner::ModelRunner;
use crate::sequence::{Origin, Sequence, SequenceId};

/// A draft sequence reserves room for so many positions at a time.
const STRIDE: usize = 256;

pub(super) struct DraftSequences {
    runner: ModelRunner,
    origin: Origin,
    target: Model,
    /// It is `None` for a model that takes only tokens.
    reader: Option<StateReader>,
    vocabulary: DraftVocabulary,
    sequences: BTreeMap<SequenceId, DraftSequence>,
    recent_gaps: RecentGaps,
    has_lacked_room: bool,
    /// The sequences for which the pool has had no room since one last ended.
    refused: BTreeSet<SequenceId>,
}

/// One chain's part of a draft model's step.
struct Part<'a, 'b> {
    chain: &'a mut Chain<'b>,
    run: DraftRun,
}

impl DraftSequences {
    pub fn new(DraftRunner { kind, mut runner }: DraftRunner, target: &ModelRunner) -> Result<Self, Error> {
        let key = runner.cache_key(Purpose::Drafts)?;
        // Its pages are cached beside the target's, unless those need the disk's whole budget to spill to.
        if target.plan().bytes.disk == Bytes::ZERO {
            runner.use_disk_cache(&key, &target.model);
        }
        let io_pool = runner.runtime.io_pool();
        let threads = runner.options.threads();
        let (draft, target) = (&runner.model, &target.model);
        let reader = |pattern, takes_normed| {
            let input = StateInput::new(draft, target, takes_normed)?;
            Ok::<_, Error>(Some(StateReader {
                input,
                width: target.graph.exported_width(),
                pattern,
                io_pool: io_pool.clone(),
                threads,
            }))
        };
        let (reader, token_map, selector) = match kind {
            DraftKind::Mtp { takes_normed } => {
                (reader(Pattern::Chain { takes_first_token: true }, takes_normed)?, None, None)
            }
            DraftKind::Eagle3 { token_map } => {
                (reader(Pattern::Chain { takes_first_token: false }, false)?, token_map, None)
            }
            DraftKind::DFlash { token_map, block } => {
                let selector = block.selector.clone();
                (reader(Pattern::Block(block), false)?, token_map, selector)
            }
            _ => (None, None, None),
        };
        Ok(Self {
            origin: Origin::of(&runner, key.root),
            target: target.clone(),
            reader,
            vocabulary: DraftVocabulary::new(draft, target, token_map, selector),
            runner,
            sequences: BTreeMap::new(),
            recent_gaps: RecentGaps::default(),
            has_lacked_room: false,
            refused: BTreeSet::new(),
        })
    }

    /// Pages that are made from a target's states depend on all that those do, such as its adapter.
    fn origin_for(&self, target: &Sequence) -> Origin {
        let own = self.origin.unsalted;
        let unsalted = self.reader.as_ref().map_or(own, |_| own.narrowed("target", &target.origin.unsalted.0));
        Origin { unsalted, salt: target.origin.salt, ..self.origin }
    }

    /// Gives a sequence's draft sequence its tokens, of which the last is not computed, and room for `more` after them. A new
    /// one will get the target's states from the position `first_state` on. Returns false, and leaves the sequence none, if
    /// the draft model cannot take the tokens.
    fn join(&mut self, id: SequenceId, target: &Sequence, more: usize, first_state: usize) -> Result<bool, Error> {
        if self.refused.contains(&id) {
            return Ok(false);
        }
        let ids = &target.ids;
        let origin = self.origin_for(target);
        if self.sequences.get(&id).is_some_and(|own| own.sequence.origin.root() != origin.root()) {
            self.remove(id);
        }
        let reader = self.reader.as_ref();
        let own = self.sequences.entry(id).or_insert_with(|| DraftSequence::new(origin, reader));
        let goes_on = own.next_position() < ids.len() && !own.target_ids.is_empty() && ids.starts_with(&own.target_ids);
        let new_ids = &ids[if goes_on { own.target_ids.len() } else { 0 }..];
        if let Some(reader) = reader.filter(|_| !goes_on) {
            own.gaps = self.recent_gaps.recall(target, reader.first_entry(0), reader.first_entry(first_state));
        }
        let end = own.gaps.entries_before(ids.len()) + more;
        let positions = Positions { least: end, most: end.next_multiple_of(STRIDE).min(origin.context) };
        let pool = &mut self.runner.kv.pool;
        let mut fits = end <= origin.context && self.runner.model.check_ids(new_ids).is_ok();
        if fits && goes_on {
            own.follow(ids);
            let pages = &own.sequence.pages;
            fits = end <= pages.kv.room() * PAGE && pages.state.room() >= origin.state.pages(end)
                || own.sequence.reserve(positions.most, pool).is_ok();
        } else if fits {
            let most = own.gaps.entries_before(ids.len() - 1);
            let start = own.sequence.continued(own.gaps.marked_ids(ids, 0).collect(), most, pool);
            match start.admit_into(&mut own.sequence.pages, positions, pool) {
                Ok(admitted) => own.restart(admitted.sequence, ids),
                Err(_) => fits = false,
            }
        }
        if !fits {
            self.remove(id);
            self.refused.insert(id);
            if !std::mem::replace(&mut self.has_lacked_room, true) {
                self.runner.notices.push(Notice::DrafterFull { context: origin.context });
            }
        } else if new_ids.len() > MOST_BEHIND {
            own.sequence.plan_checkpoints(self.target.tokenizer()?);
        }
        Ok(fits)
    }

    fn remove(&mut self, id: SequenceId) {
        if let Some(DraftSequence { mut sequence, .. }) = self.sequences.remove(&id) {
            sequence.end_request(&mut self.runner.kv);
            sequence.pages.release(&mut self.runner.kv.pool);
        }
    }

    /// Makes a draft sequence's next entry one that the `known` states allow. It takes what is cached of the entries before
    /// that, and leaves out the rest.
    fn pass_unknown(&mut self, id: SequenceId, target: &Sequence, known: Range<usize>) -> Result<(), Error> {
        let own = self.sequences.get_mut(&id).expect("it has joined");
        let Some(first) = self.reader.as_ref().map(|reader| reader.first_entry(known.start)) else { return Ok(()) };
        let most = own.gaps.entries_before(known.end.min(target.ids.len() - 1));
        while own.next_position() < first && own.sequence.take_cached(most, usize::MAX, &mut self.runner)? {}
        if own.next_position() < first {
            let gap = Gap::new(own.gaps.end_of(own.sequence.computed)..first, target);
            self.recent_gaps.remember(gap.clone());
            own.leave_out(gap, &target.ids);
            own.sequence.plan_checkpoints(self.target.tokenizer()?);
        }
        Ok(())
    }

    /// Readies a draft sequence for a chain's first guess. Returns false if it can make none.
    fn start_chain(&mut self, chain: &mut Chain) -> Result<bool, Error> {
        let length = chain.sequence.ids.len();
        let most_undone = self.origin.state.most_undone();
        let Some(reader) = &self.reader else {
            chain.most = chain.most.min(most_undone - 1);
            return self.join(chain.id, chain.sequence, chain.most - 1, 0);
        };
        // The block has an entry for its last guess too.
        let is_block = matches!(reader.pattern, Pattern::Block(_));
        let known = self.sequences.get(&chain.id).map_or(0..0, |own| own.states.known().positions());
        let pending = length.saturating_sub(known.end);
        if known.is_empty() || !(1..MOST_PENDING.min(most_undone - 1)).contains(&pending) {
            return Ok(false);
        }
        chain.most = chain.most.min(most_undone - pending - usize::from(is_block));
        let more = chain.most - usize::from(!is_block);
        if !self.join(chain.id, chain.sequence, more, known.start)? {
            return Ok(false);
        }
        if self.sequences[&chain.id].states.known().positions() != known {
            return Ok(false);
        }
        self.pass_unknown(chain.id, chain.sequence, known.clone())?;
        let own = self.sequences.get_mut(&chain.id).expect("it has joined");
        own.own_states.clear();
        Ok(own.next_position() <= known.end)
    }

    /// A chain's next run, if that has at most so many tokens and outputs.
    fn next_run(&self, chain: &Chain, tokens: usize, outputs: usize) -> Result<Option<DraftRun>, Error> {
        let own = &self.sequences[&chain.id];
        if chain.sequence.ids.len().saturating_sub(own.next_position()) > tokens {
            return Ok(None);
        }
        let run = match &self.reader {
            None => own.token_run(chain),
            Some(reader @ StateReader { pattern: Pattern::Chain { .. }, .. }) => own.chain_run(chain, reader)?,
            Some(reader @ StateReader { pattern: Pattern::Block(block), .. }) => {
                let pending = chain.sequence.ids.len() - own.states.known().positions().end;
                own.block_run(chain, reader, block.mask_token, (pending + chain.most).min(block.size).min(outputs))?
            }
        };
        Ok(Some(run).filter(|run| run.ids.len() <= tokens))
    }

    /// Takes one step of the draft model. Returns the chains that need another before their next guess.
    fn step<'a, 'b>(&mut self, chains: Vec<&'a mut Chain<'b>>) -> Result<Vec<&'a mut Chain<'b>>, Error> {
        let mut room = self.runner.plan().ubatch;
        let outputs = self.runner.inputs().outputs / chains.len();
        let mut parts = BTreeMap::new();
        for chain in chains {
            let Some(run) = self.next_run(chain, room, outputs)? else {
                chain.close();
                continue;
            };
            room -= run.ids.len();
            parts.insert(chain.id, Part { chain, run });
        }
        let mut waiting = Vec::new();
        if parts.is_empty() {
            return Ok(waiting);
        }
        let in_step = self.sequences.iter_mut().filter(|(id, _)| parts.contains_key(id));
        let mut in_step: Vec<&mut DraftSequence> = in_step.map(|(_, own)| own).collect();
        let graph = self.runner.model.graph.clone();
        // A token that the target has yet to compute is no guess, so the host must put it in.
        if parts.values().all(|part| part.run.guessed == part.chain.length()) {
            let rounds = Chain::rounds(&parts.values().map(|part| &*part.chain).collect::<Vec<_>>(), &self.runner);
            parts.values_mut().for_each(|part| part.run.draws = part.chain.draws(rounds - 1));
        }
        let outputs: Vec<usize> = parts.values().map(|part| part.run.outputs).collect();
        let inputs = in_step.iter_mut().zip(parts.values()).map(|(own, part)| part.run.input(own));
        let results = self.runner.step(&mut inputs.collect::<Vec<_>>())?;
        let outputs = graph.draft_outputs(results, &outputs);
        let is_block = matches!(self.reader, Some(StateReader { pattern: Pattern::Block(_), .. }));
        let mut ends = Vec::new();
        for ((own, Part { chain, run }), outputs) in in_step.iter_mut().zip(parts.into_values()).zip(outputs) {
            let known = chain.length();
            for (position, output) in (run.guessed..).zip(outputs) {
                own.own_states.extend((!is_block && !output.exported.is_empty()).then(|| output.exported.to_vec()));
                if position == chain.length() && chain.is_open() {
                    self.vocabulary.draw(chain, output)?;
                }
            }
            ends.push(run.kept_end());
            if is_block {
                chain.close();
            } else if run.guessed < known {
                waiting.push(chain);
            }
        }
        for (own, end) in in_step.into_iter().zip(ends) {
            end.into_iter().for_each(|end| own.sequence.advance(end, &mut self.runner.kv));
        }
        Ok(waiting)
    }

    /// Computes up to so many `tokens` of a draft sequence's entries before the position `end`.
    fn catch_up(&mut self, verified: &Verified, end: usize, mut tokens: usize) -> Result<(), Error> {
        let &Verified { id, sequence: target, ref positions, hidden } = verified;
        let known = self.sequences[&id].states.followed_by(positions.start, hidden).positions();
        self.pass_unknown(id, target, known)?;
        let runner = &mut self.runner;
        let own = self.sequences.get_mut(&id).expect("it has joined");
        let end = own.gaps.entries_before(end);
        while tokens > 0 && own.sequence.computed < end {
            if own.sequence.take_cached(end, usize::MAX, runner)? || own.sequence.computed == end {
                continue;
            }
            let start = own.sequence.computed;
            // A checkpoint that has failed to load leaves it further back, where the next call will find it.
            let known = own.states.followed_by(positions.start, hidden);
            if self.reader.as_ref().is_some_and(|it| own.next_position() < it.first_entry(known.positions().start)) {
                break;
            }
            let stop = end.min(own.sequence.next_checkpoint().unwrap_or(end)).min(start + runner.plan().ubatch);
            let run = own.run_to(stop, self.reader.as_ref(), known)?;
            runner.step(&mut [run.input(own)])?;
            own.sequence.advance(stop, &mut runner.kv);
            own.sequence.checkpoint_if_due(&mut runner.kv);
            tokens = tokens.saturating_sub(stop - start);
        }
        Ok(())
    }
}

impl Drafter for DraftSequences {
    fn extend(&mut self, chains: &mut [&mut Chain], _: &mut ModelRunner) -> Result<(), Error> {
        self.runner.prepare_layout()?;
        let mut waiting = Vec::new();
        for chain in chains {
            if !chain.guesses.is_empty() || self.start_chain(chain)? {
                waiting.push(&mut **chain);
            } else {
                chain.close();
            }
        }
        while !waiting.is_empty() {
            waiting = self.step(waiting)?;
        }
        Ok(())
    }

    fn learn(&mut self, verified: &Verified, tokens: usize) -> Result<(), Error> {
        let &Verified { id, sequence: target, ref positions, hidden } = verified;
        if !self.join(id, target, 0, positions.start)? {
            return Ok(());
        }
        let end = positions.end.min(target.ids.len() - 1);
        let own = &self.sequences[&id];
        // What a request's end leaves is cached for the next one.
        let is_due = target.pending() == 0 || own.gaps.entries_before(end) >= own.sequence.computed + MOST_BEHIND;
        if is_due && tokens > 0 {
            self.catch_up(verified, end, tokens)?;
        }
        let own = self.sequences.get_mut(&id).expect("it has joined");
        let needed = own.next_position().clamp(end.saturating_sub(MOST_BEHIND), end).saturating_sub(1);
        own.states.keep(positions.start, hidden, needed);
        Ok(())
    }

    fn restart(&mut self, id: SequenceId) {
        self.refused.remove(&id);
    }

    fn release(&mut self, id: SequenceId) {
        self.remove(id);
        self.refused.clear();
    }

    fn runner(&mut self) -> &mut ModelRunner {
        &mut self.runner
    }
}
