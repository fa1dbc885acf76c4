//! Checkpoints: the places from which a model with a state can go on.
//!
//! History can be cut anywhere, but a state is that of one position. So its pages are sealed now and then, with the
//! last page of history if that is not full, and are cached and written to disk like any others. The next step writes
//! to copies. A full page of a ring has the same key in every checkpoint, so it is kept once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use outcore_memory::{Key, PagePool};
use outcore_ops::layout::PAGE;

use super::SequenceId;
use super::sequence::Sequence;
use crate::context::Context;
use crate::executor::Executor;
use crate::{Error, Tokenizer};

/// A step that ends this far past the last checkpoint makes one. Far from the prompt's end, where an edit leaves much to
/// compute anyway, the interval is one part in so many of the rest, up to a bound.
const INTERVAL: usize = 1024;
const PARTS_OF_THE_REST: usize = 4;
const LONGEST_INTERVAL: usize = 8192;
/// A long message has a checkpoint this far before its end, however long steps are.
const BEFORE_THE_END: usize = 1000;
/// A first message of this many tokens is likely to start other conversations too.
const LONG_OPENING: usize = 256;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// The position of the last. No other is made within a page of it.
    pub last: usize,
    /// Positions at which steps should end, to make one.
    wanted: BTreeSet<usize>,
    /// Those that this request has made or started from.
    pub passed: BTreeSet<usize>,
    /// See [`super::recent`]. From the oldest.
    pub recent: Vec<usize>,
    /// One that is being fetched.
    target: Option<Target>,
    /// Until it has computed this far, there is none to find.
    barren: usize,
    /// One that another prompt is to make.
    awaited: Option<usize>,
    /// One that seemed to be there, and was not. Until it has been passed, only earlier ones are tried.
    lost: usize,
}

#[derive(Clone, Copy)]
struct Target {
    position: usize,
    /// How far history has been fetched, and how far full pages can take it.
    reached: usize,
    covered: usize,
}

impl Checkpoints {
    pub fn after(last: usize) -> Self {
        Self { last, ..Self::default() }
    }
}

impl Sequence {
    /// The key that stands for all tokens before a position.
    fn tip(&self, position: usize) -> Key {
        let parent = (position / PAGE).checked_sub(1).map_or_else(|| self.origin.root(), |page| self.keys[page]);
        if position.is_multiple_of(PAGE) { parent } else { parent.child(&self.ids[position / PAGE * PAGE..position]) }
    }

    fn partial_key(&self, position: usize) -> Key {
        self.tip(position).of_checkpoint(usize::MAX)
    }

    fn state_key(&self, position: usize, index: usize) -> Key {
        let index = self.origin.state.stand_in(index, position);
        let page = self.origin.state.ring_and_page(index, position).map_or(usize::MAX, |(_, page)| page);
        (if page < position / PAGE { self.keys[page] } else { self.tip(position) }).of_checkpoint(index)
    }

    pub fn state_keys(&self, position: usize) -> Vec<Key> {
        (0..self.origin.state.pages(position)).map(|index| self.state_key(position, index)).collect()
    }

    /// Those of a checkpoint's state, and of its last page of history if that is not full.
    pub fn checkpoint_keys(&self, position: usize) -> Vec<Key> {
        let mut keys = self.state_keys(position);
        if !keys.is_empty() && !position.is_multiple_of(PAGE) {
            keys.push(self.partial_key(position));
        }
        keys
    }

    /// Asks for checkpoints where the next prompt is likely to leave this one: after the last two messages, after a
    /// long first one, near the ends of the last two long ones, and before the last token.
    pub fn plan_checkpoints(&mut self, tokenizer: &Tokenizer) {
        if self.origin.state.is_none() {
            return;
        }
        let ends: Vec<usize> = (1..self.ids.len()).filter(|&end| tokenizer.ends_message(self.ids[end - 1])).collect();
        let bounds = [&[0], &ends[..], &[self.ids.len()]].concat();
        let long_messages = bounds.windows(2).filter(|message| message[1] - message[0] > INTERVAL);
        let wanted = &mut self.checkpoints.wanted;
        wanted.extend(ends.iter().rev().take(2));
        wanted.extend(ends.first().filter(|&&end| end >= LONG_OPENING));
        wanted.extend(long_messages.rev().take(2).map(|message| message[1] - BEFORE_THE_END));
        wanted.insert(self.ids.len() - 1);
    }

    /// The most tokens that its next step should take.
    pub fn until_checkpoint(&self) -> usize {
        let Checkpoints { last, wanted, .. } = &self.checkpoints;
        wanted.range((self.computed + 1).max(last + PAGE)..).next().map_or(usize::MAX, |at| at - self.computed)
    }

    pub fn checkpoint_if_due(&mut self, context: &mut Context) {
        let Checkpoints { last, wanted, .. } = &self.checkpoints;
        let interval = ((self.ids.len() - self.computed) / PARTS_OF_THE_REST).clamp(INTERVAL, LONGEST_INTERVAL);
        if wanted.contains(&self.computed) || self.computed >= last + interval {
            self.checkpoint_unless_near(context);
        }
    }

    fn checkpoint_unless_near(&mut self, context: &mut Context) {
        if self.computed >= self.checkpoints.last + PAGE {
            self.checkpoint(context);
        }
    }

    /// It must still have the room to grow.
    pub fn checkpoint(&mut self, context: &mut Context) {
        self.seal_checkpoint(&self.checkpoint_keys(self.computed), &mut context.pool);
        self.pass_checkpoint(context);
    }

    /// `keys` are the [`Self::checkpoint_keys`] of where it is.
    pub fn seal_checkpoint(&mut self, keys: &[Key], pool: &mut PagePool) {
        let (state, partial) = keys.split_at(self.origin.state.pages(self.computed));
        for (index, &key) in state.iter().enumerate() {
            if self.origin.state.stand_in(index, self.computed) == index {
                pool.seal(&mut self.pages.state, index, key);
            }
        }
        partial.iter().for_each(|&key| pool.seal(&mut self.pages.history, self.computed / PAGE, key));
    }

    /// Notes that there is a checkpoint where it is.
    fn pass_checkpoint(&mut self, context: &mut Context) {
        self.checkpoints.last = self.computed;
        self.checkpoints.passed.insert(self.computed);
        self.keep_checkpoint(self.computed, context);
    }

    /// Whether the cache on disk has room for a checkpoint, with the history before it.
    fn fits_on_disk(&self, position: usize, context: &Context) -> bool {
        position.div_ceil(PAGE) + self.origin.state.pages(position) <= context.most_kept()
    }

    fn keep_checkpoint(&self, position: usize, context: &mut Context) {
        let keys = self.checkpoint_keys(position);
        context.confirm(&keys);
        if self.fits_on_disk(position, context) {
            context.keep(0, &keys);
        }
    }

    /// Makes a last checkpoint, and has all that the request stands on count as just used on disk, though it may have
    /// been found in RAM: its history, and the checkpoints where prompts are likely to part. The start counts as the
    /// newest, since nothing after it can be used without it. It must still have the room to grow.
    pub fn end_request(&mut self, context: &mut Context) {
        let mut end = self.computed / PAGE;
        if !self.origin.state.is_none() {
            self.checkpoint_unless_near(context);
            let mut kept = self.checkpoints.wanted.clone();
            kept.extend(self.settle_recent(context));
            let can_keep = |position: &usize| *position <= self.computed && self.fits_on_disk(*position, context);
            let furthest = self.checkpoints.passed.iter().copied().rfind(can_keep);
            kept.extend(furthest);
            kept.retain(can_keep);
            // History beyond the quota would push out the last checkpoint within it.
            end = furthest.filter(|&furthest| furthest < self.checkpoints.last).map_or(end, |furthest| furthest / PAGE);
            for &position in kept.iter().rev() {
                let first = end.min(position / PAGE);
                context.keep(first, &self.keys[first..end]);
                self.keep_checkpoint(position, context);
                end = first;
            }
        }
        context.keep(0, &self.keys[..end]);
    }

    /// Gives up a state that may be half written, and goes back to the anchor.
    pub fn rewind(&mut self, pool: &mut PagePool) {
        if !self.origin.state.is_none() {
            let anchor = self.pages.anchor.pages().iter().enumerate();
            anchor.for_each(|(index, &id)| pool.put(&mut self.pages.state, index, id));
            let Checkpoints { last, target, barren, .. } = &mut self.checkpoints;
            (self.computed, *last, *target, *barren) = (self.anchor, self.anchor, None, 0);
        }
    }

    /// The last checkpoint up to position `most` that is ahead of it. Where history is known further than that, other
    /// prompts part from this one, so it asks for a checkpoint there.
    fn find_checkpoint(&mut self, most: usize, context: &Context) -> Option<Target> {
        // The pages that the last token wrote to are the likeliest to be missing.
        let state = self.origin.state;
        let newest = |position: usize| state.index(0, (position - 1) / PAGE) * usize::from(state.heads == 0);
        let Checkpoints { barren, awaited, lost, .. } = self.checkpoints;
        if awaited.is_some_and(|position| context.has(&self.state_key(position, newest(position)))) {
            self.checkpoints.awaited = None;
        } else if self.computed < barren {
            return None;
        }
        let most = if self.computed < lost { most.min(lost - 1) } else { most };
        let known =
            self.keys.iter().take(most.div_ceil(PAGE)).skip(self.computed / PAGE).take_while(|key| context.has(key));
        let covered = (self.computed / PAGE + known.count()) * PAGE;
        let is_whole = |&position: &usize| {
            let mut indexes = [newest(position)].into_iter().chain(0..state.pages(position));
            indexes.all(|index| context.has(&self.state_key(position, index)))
                && (position <= covered || context.has(&self.partial_key(position)))
        };
        let found = (self.computed + 1..=most.min(covered + PAGE - 1)).rev().find(is_whole);
        self.checkpoints.wanted.extend(Some(covered.min(most)).filter(|&parting| parting > self.computed));
        self.checkpoints.barren = covered;
        found.map(|position| Target { position, reached: self.computed, covered })
    }

    /// [`Self::catch_up`] for a model with a state.
    pub fn resume(&mut self, most: usize, from_disk: usize, executor: &mut Executor) -> Result<bool, Error> {
        executor.change_layout()?;
        let target = self.checkpoints.target.take().or_else(|| self.find_checkpoint(most, &executor.context));
        let Some(target @ Target { position, reached, covered }) = target else { return Ok(false) };
        let end = position.min(covered);
        let (reached, more) =
            self.fetch_history(reached / PAGE * PAGE..end.next_multiple_of(PAGE), from_disk, executor)?;
        if more {
            self.checkpoints.target = Some(Target { reached, ..target });
            return Ok(true);
        }

        let (Executor { context, setup, .. }, keys) = (executor, self.state_keys(position));
        let (backend, partial) = (setup.processor.backend(), [self.partial_key(position)]);
        let mut whole = Ok(false);
        if reached >= end {
            whole = context.fetch(backend, &mut self.pages.state, (0, &keys), usize::MAX).map(|it| it.0 == keys.len());
            if position > covered && matches!(whole, Ok(true)) {
                whole =
                    context.fetch(backend, &mut self.pages.history, (position / PAGE, &partial), 1).map(|it| it.0 == 1);
            }
            if !matches!(whole, Ok(true)) {
                self.rewind(&mut context.pool);
            }
        }
        if whole? {
            self.computed = position;
            self.checkpoints.wanted.insert(position);
            self.pass_checkpoint(context);
            return Ok(false);
        }
        (self.checkpoints.lost, self.checkpoints.barren) = (position, 0);
        Ok(true)
    }
}

/// Of prompts that start alike, the furthest computes up to where they part, and makes a checkpoint there. Returns the
/// others, which should wait for it.
pub(super) fn followers(sequences: &mut BTreeMap<SequenceId, Sequence>) -> Vec<SequenceId> {
    let mut prompts: Vec<_> =
        sequences.iter_mut().filter(|(_, it)| it.pending() > 1 && !it.origin.state.is_none()).collect();
    prompts.sort_by_key(|(_, sequence)| Reverse(sequence.computed));
    let mut waiting = Vec::new();
    while let Some((&id, own)) = prompts.pop() {
        let parting = |leader: &Sequence| {
            let page = leader.computed / PAGE;
            let pages = own.keys.iter().zip(&leader.keys).skip(page).take_while(|(a, b)| a == b).count();
            let position = ((page + pages) * PAGE).min(own.ids.len().min(leader.ids.len()) - 1);
            (pages > 0 && position > leader.computed && position >= own.computed + PAGE).then_some(position)
        };
        if let Some((leader, position)) =
            prompts.iter_mut().find_map(|(_, it)| parting(it).map(|position| (it, position)))
        {
            leader.checkpoints.wanted.insert(position);
            own.checkpoints.awaited = Some(position);
            waiting.push(id);
        } else if own.checkpoints.awaited.take().is_some() {
            // Its leader has left, perhaps with an earlier checkpoint.
            own.checkpoints.barren = 0;
            waiting.push(id);
        }
    }
    waiting
}
