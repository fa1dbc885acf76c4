//! Recent checkpoints: those that follow an answer as it grows, for a model with a state.
//!
//! The next prompt often leaves an answer shortly before its end. A stop string is cut off, a client has not seen the
//! last tokens, a template trims the text or writes a call anew. None of that is known in time, so each page of an answer
//! gets a checkpoint, which is discarded again as the answer moves on. One costs a copy of what every step writes anyway.

use std::collections::HashSet;

use outcore_ops::layout::PAGE;

use super::sequence::Sequence;
use crate::context::Context;
use crate::generation::Job;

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
    /// Comes after each step.
    pub fn follow_answer(&mut self, context: &mut Context) {
        let state_pages = self.origin.state.pages(self.computed);
        let latest = self.checkpoints.last.max(self.checkpoints.recent.last().copied().unwrap_or(0));
        let answers = self.job.as_ref().is_some_and(|job| job.is_running() && job.decodes());
        if state_pages == 0 || !answers || self.computed / PAGE <= latest / PAGE {
            return;
        }
        // Without a disk to fall back on, these must not push the prompt's own checkpoints out of memory.
        let most = match context.store {
            Some(_) => usize::MAX,
            None => (context.pool.spare() / (state_pages + 1)).saturating_sub(self.checkpoints.passed.len()),
        };
        let before = std::mem::take(&mut self.checkpoints.recent);
        let recent = thinned(&[&before[..], &[self.computed]].concat(), most);
        let needed: HashSet<_> = recent.iter().flat_map(|&position| self.checkpoint_keys(position)).collect();
        for &position in before.iter().filter(|position| !recent.contains(position)) {
            self.checkpoint_keys(position)
                .iter()
                .filter(|key| !needed.contains(key))
                .for_each(|key| context.discard(key));
        }
        if !recent.is_empty() {
            let keys = self.checkpoint_keys(self.computed);
            context.add_provisional(&keys);
            self.seal_checkpoint(&keys, &mut context.pool);
        }
        self.checkpoints.recent = recent;
    }

    /// Leaves the recent checkpoints in memory, as any cached pages. Returns those that are worth a place on disk too:
    /// the last few of an answer that was cut off, and otherwise one.
    pub fn settle_recent(&mut self, context: &mut Context) -> Vec<usize> {
        let recent = std::mem::take(&mut self.checkpoints.recent);
        recent.iter().for_each(|&position| context.confirm(&self.checkpoint_keys(position)));
        let newest_first = recent.into_iter().rev();
        if self.job.as_ref().is_some_and(Job::is_running) {
            newest_first.take(LADDER[0].count).collect()
        } else {
            newest_first.filter(|position| position + LOOSE_END <= self.computed).take(1).collect()
        }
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
