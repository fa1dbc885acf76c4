//! Recent checkpoints: those that follow an answer as it grows, for a model with a state.
//!
//! The next prompt often leaves an answer shortly before its end. A stop string is cut off, a client has not seen the
//! last tokens, a template trims the text or writes a call anew. None of that is known in time, so each page of an answer
//! gets a checkpoint, which is discarded again as the answer moves on. One costs a copy of what every step writes anyway.

use std::collections::HashSet;

use outcore_ops::layout::PAGE;

use super::state::Sequence;
use crate::generate::ActiveRequest;
use crate::kv::KvCache;

/// Of the last `count` blocks of `stride` positions, each keeps its first checkpoint.
struct Rung {
    stride: usize,
    count: usize,
}

const LADDER: [Rung; 3] =
    [Rung { stride: PAGE, count: 3 }, Rung { stride: 4 * PAGE, count: 2 }, Rung { stride: 16 * PAGE, count: 2 }];
/// The tokens at the end of a whole answer that may be trimmed, or tokenized otherwise.
const LOOSE_END: usize = 4;

/// The positions that stay, of which the newest `most`.
fn thinned(positions: &[usize], most: usize) -> Vec<usize> {
    let kept_by = |rung: &Rung| {
        let blocks = positions.chunk_by(|a, b| a / rung.stride == b / rung.stride);
        blocks.rev().take(rung.count).map(|block| block[0]).collect::<Vec<_>>()
    };
    let mut kept: Vec<usize> = LADDER.iter().flat_map(kept_by).collect();
    kept.sort_unstable();
    kept.dedup();
    kept.split_off(kept.len().saturating_sub(most))
}

impl Sequence {
    /// Checkpoints an answer's newest page, and thins its older checkpoints. The call comes after each step.
    pub fn checkpoint_recent(&mut self, kv: &mut KvCache) {
        let state_pages = self.origin.state.pages(self.computed);
        let latest = self.checkpoints.last.max(self.checkpoints.recent.last().copied().unwrap_or(0));
        let answers = self.request.as_ref().is_some_and(|request| request.is_running() && request.decodes());
        if state_pages == 0 || !answers || self.computed / PAGE <= latest / PAGE {
            return;
        }
        // Without a disk to fall back on, these must not push the prompt's own checkpoints out of memory.
        let most = match kv.has_disk_cache() {
            true => usize::MAX,
            false => (kv.pool.spare() / (state_pages + 1)).saturating_sub(self.checkpoints.passed.len()),
        };
        let before = std::mem::take(&mut self.checkpoints.recent);
        let recent = thinned(&[&before[..], &[self.computed]].concat(), most);
        let needed: HashSet<_> = recent.iter().flat_map(|&position| self.checkpoint_keys(position)).collect();
        for &position in before.iter().filter(|position| !recent.contains(position)) {
            self.checkpoint_keys(position).iter().filter(|key| !needed.contains(key)).for_each(|key| kv.discard(key));
        }
        if !recent.is_empty() {
            let keys = self.checkpoint_keys(self.computed);
            kv.add_provisional(&keys);
            self.seal_checkpoint(&keys, &mut kv.pool);
        }
        self.checkpoints.recent = recent;
    }

    /// Leaves the recent checkpoints in memory, as any cached pages. Returns those that are worth a place on disk too:
    /// the last few of an answer that was cut off, and otherwise one.
    pub fn settle_recent(&mut self, kv: &mut KvCache) -> Vec<usize> {
        let recent = std::mem::take(&mut self.checkpoints.recent);
        recent.iter().for_each(|&position| kv.confirm(&self.checkpoint_keys(position)));
        let newest_first = recent.into_iter().rev();
        if self.request.as_ref().is_some_and(ActiveRequest::is_running) {
            newest_first.take(LADDER[0].count).collect()
        } else {
            newest_first.filter(|position| position + LOOSE_END <= self.computed).take(1).collect()
        }
    }

    /// Makes a last checkpoint, and has all that the request stands on count as just used on disk, though it may have
    /// been found in RAM: its KV, and the checkpoints where prompts are likely to part. The start counts as the
    /// newest, since nothing after it can be used without it. It must still have the room to grow.
    pub fn end_request(&mut self, kv: &mut KvCache) {
        let mut end = self.computed / PAGE;
        if !self.origin.state.is_none() {
            self.checkpoint_unless_near(kv);
            let mut kept = self.checkpoints.wanted.clone();
            kept.extend(self.settle_recent(kv));
            let can_keep = |position: &usize| *position <= self.computed && self.fits_on_disk(*position, kv);
            let furthest = self.checkpoints.passed.iter().copied().rfind(can_keep);
            kept.extend(furthest);
            kept.retain(can_keep);
            // KV beyond the quota would push out the last checkpoint within it.
            end = furthest.filter(|&furthest| furthest < self.checkpoints.last).map_or(end, |furthest| furthest / PAGE);
            for &position in kept.iter().rev() {
                let first = end.min(position / PAGE);
                kv.keep(first, &self.keys[first..end]);
                self.keep_checkpoint(position, kv);
                end = first;
            }
        }
        kv.keep(0, &self.keys[..end]);
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::Random;

    use super::*;

    #[test]
    fn a_few_checkpoints_stay_close_behind_the_end() {
        let mut random = Random(1);
        let mut recent = vec![0];
        let mut end = 0;
        while end < 3000 {
            end += 1 + random.below(3);
            if end / PAGE > recent[recent.len() - 1] / PAGE {
                recent = thinned(&[&recent[..], &[end]].concat(), usize::MAX);
            }
            assert!(recent.len() <= 7);
            for (back, most_lost) in [(1, 18), (28, 18), (60, 66), (250, 258)] {
                let parting = end.saturating_sub(back);
                let start = recent.iter().rfind(|&&position| position <= parting).unwrap();
                assert!(parting - start <= most_lost, "{recent:?} for {parting}");
            }
        }
    }
}
