//! Takes what has been computed before: the pages that the prefix tree or the disk cache has for a sequence's tokens.

use std::ops::Range;

use outcore_ops::layout::PAGE;

use super::state::{Checkpoints, Fetching, Sequence};
use crate::error::Error;
use crate::kv::{Fetched, KvCache};
use crate::runner::{ModelRunner, SequenceInput};

/// How far a sequence's KV has been fetched.
struct Reached {
    position: usize,
    /// Whether the disk cache has the next page too.
    has_more: bool,
}

impl Sequence {
    /// Goes on toward position `most` with what the prefix tree has, and with up to `from_disk` pages from the disk
    /// cache. Returns whether the disk cache may have more pages, so that the call is worth repeating.
    pub fn take_cached(&mut self, most: usize, from_disk: usize, runner: &mut ModelRunner) -> Result<bool, Error> {
        runner.prepare_layout()?;
        let from_disk = from_disk.min(runner.pages_at_once());
        if !self.origin.state.is_none() {
            return self.take_checkpoint(most, from_disk, &mut runner.kv);
        }
        let reached = self.fetch_kv(self.computed..most, from_disk, &mut runner.kv)?;
        self.computed = reached.position;
        Ok(reached.has_more)
    }

    /// Gets to position `end` at once, with no logits, in steps that no other sequence shares.
    pub fn fill(&mut self, end: usize, runner: &mut ModelRunner) -> Result<(), Error> {
        self.add_keys();
        while self.computed < end {
            if self.take_cached(end, usize::MAX, runner)? || self.computed == end {
                continue;
            }
            let start = self.computed;
            let stop = end.min(start + runner.plan().ubatch);
            runner.step(&mut [SequenceInput::new(
                &self.ids[..start],
                &self.ids[start..stop],
                start,
                0,
                &mut self.pages,
                self.origin.adapter,
            )])?;
            self.advance(stop, &mut runner.kv);
            self.checkpoint_if_due(&mut runner.kv);
        }
        Ok(())
    }

    fn fetch_kv(&mut self, positions: Range<usize>, from_disk: usize, kv: &mut KvCache) -> Result<Reached, Error> {
        let first = positions.start / PAGE;
        let end = self.keys.len().min(positions.end.div_ceil(PAGE));
        let keys = if positions.is_empty() { &[][..] } else { &self.keys[first..end] };
        // One token is sooner computed than read.
        let reads = positions.len() > 1 && self.missed != Some(first);
        let Fetched { pages, next_is_damaged } =
            kv.fetch(&mut self.pages.kv, first, keys, if reads { from_disk } else { 0 })?;
        self.missed = next_is_damaged.then_some(first + pages).or(self.missed);
        Ok(Reached {
            position: ((first + pages) * PAGE).clamp(positions.start, positions.end.max(positions.start)),
            has_more: !next_is_damaged && pages > 0 && keys.get(pages).is_some_and(|key| kv.has(key)),
        })
    }

    /// The last checkpoint up to position `most` that is ahead of the sequence. Where KV is known further than that,
    /// other prompts part from this one, so it asks for a checkpoint there.
    fn find_checkpoint(&mut self, most: usize, kv: &KvCache) -> Option<Fetching> {
        // The pages that the last token wrote to are the likeliest to be missing.
        let state = self.origin.state;
        let newest = |position: usize| state.index(0, (position - 1) / PAGE) * usize::from(!state.is_recurrent());
        let Checkpoints { none_before, awaited, lost, .. } = self.checkpoints;
        if awaited.is_some_and(|position| kv.has(&self.state_key(position, newest(position)))) {
            self.checkpoints.awaited = None;
        } else if self.computed < none_before {
            return None;
        }
        let most = if self.computed < lost { most.min(lost - 1) } else { most };
        let known = self.keys.iter().take(most.div_ceil(PAGE)).skip(self.computed / PAGE).take_while(|key| kv.has(key));
        let covered = (self.computed / PAGE + known.count()) * PAGE;
        let is_whole = |&position: &usize| {
            let mut indexes = [newest(position)].into_iter().chain(0..state.pages(position));
            indexes.all(|index| kv.has(&self.state_key(position, index)))
                && (position <= covered || kv.has(&self.partial_key(position)))
        };
        let found = (self.computed + 1..=most.min(covered + PAGE - 1)).rev().find(is_whole);
        self.checkpoints.wanted.extend(Some(covered.min(most)).filter(|&parting| parting > self.computed));
        self.checkpoints.none_before = covered;
        found.map(|position| Fetching { position, reached: self.computed, covered })
    }

    /// [`Self::take_cached`] for a model with a state.
    fn take_checkpoint(&mut self, most: usize, from_disk: usize, kv: &mut KvCache) -> Result<bool, Error> {
        let fetching = self.checkpoints.fetching.take().or_else(|| self.find_checkpoint(most, kv));
        let Some(fetching @ Fetching { position, covered, .. }) = fetching else { return Ok(false) };
        let end = position.min(covered);
        let reached = self.fetch_kv(fetching.reached / PAGE * PAGE..end.next_multiple_of(PAGE), from_disk, kv)?;
        if reached.has_more {
            self.checkpoints.fetching = Some(Fetching { reached: reached.position, ..fetching });
            return Ok(true);
        }
        if reached.position >= end {
            let whole = self.fetch_state(fetching, kv);
            if matches!(whole, Ok(true)) {
                self.computed = position;
                self.checkpoints.wanted.insert(position);
                self.pass_checkpoint(kv);
                return Ok(false);
            }
            self.rewind(&mut kv.pool);
            whole?;
        }
        self.checkpoints.lost = position;
        self.checkpoints.none_before = 0;
        Ok(true)
    }

    /// Fetches a checkpoint's state, and its last page of KV if that is not full. Returns whether all were there.
    fn fetch_state(&mut self, Fetching { position, covered, .. }: Fetching, kv: &mut KvCache) -> Result<bool, Error> {
        let keys = self.state_keys(position);
        let partial = [self.partial_key(position)];
        Ok(kv.fetch(&mut self.pages.state, 0, &keys, usize::MAX)?.pages == keys.len()
            && (position <= covered || kv.fetch(&mut self.pages.kv, position / PAGE, &partial, 1)?.pages == 1))
    }
}
