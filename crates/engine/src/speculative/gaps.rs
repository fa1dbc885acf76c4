//! The positions that a draft sequence leaves out, because the target's states there are not known.
//!
//! The target computes nothing for tokens that it finds in a cache or restores. A drafter that lacks those too goes on from
//! what it has, as if the tokens between were not there. Its *entries* are the positions that remain. The id after a gap is
//! marked with a hash of all tokens before it, so pages are still named by exactly what they were computed from.

use std::collections::VecDeque;
use std::ops::Range;

use outcore_memory::Key;
use outcore_ops::layout::PAGE;

use crate::sequence::Sequence;

/// Each turn of a conversation usually leaves one: the part of a page at the end of the turn before.
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone)]
pub(super) struct Gap {
    positions: Range<usize>,
    /// Stands for the target's tokens up to the gap's end.
    key: Key,
}

impl Gap {
    pub fn new(positions: Range<usize>, target: &Sequence) -> Self {
        let pages = (positions.end / PAGE).min(target.keys.len());
        let parent = target.keys[..pages].last().copied().unwrap_or_else(|| target.origin.root());
        Self { key: parent.child(&target.ids[pages * PAGE..positions.end]), positions }
    }

    /// No token has such an id.
    fn mark(&self, id: u32) -> u32 {
        let [.., a, b, c, d] = self.key.0;
        (id ^ u32::from_le_bytes([a, b, c, d])) | 1 << 31
    }
}

/// One sequence's gaps, in order, with an entry between any two.
#[derive(Default)]
pub(super) struct Gaps(Vec<Gap>);

impl Gaps {
    /// How many entries come before a position.
    pub fn entries_before(&self, position: usize) -> usize {
        let left_out = |gap: &Gap| gap.positions.end.min(position).saturating_sub(gap.positions.start);
        position - self.0.iter().map(left_out).sum::<usize>()
    }

    pub fn position_of(&self, entry: usize) -> usize {
        let pass =
            |position, gap: &Gap| position + if gap.positions.start <= position { gap.positions.len() } else { 0 };
        self.0.iter().fold(entry, pass)
    }

    /// The position after those of the first so many entries.
    pub fn end_of(&self, entries: usize) -> usize {
        entries.checked_sub(1).map_or(0, |last| self.position_of(last) + 1)
    }

    /// The ids that name the entries of `ids`, from the position `start` on.
    pub fn marked_ids(&self, ids: &[u32], start: usize) -> impl Iterator<Item = u32> {
        (start..).zip(&ids[start..]).filter_map(|(position, &id)| {
            match self.0.get(self.0.partition_point(|gap| gap.positions.end < position)) {
                Some(gap) if gap.positions.end == position => Some(gap.mark(id)),
                Some(gap) if gap.positions.contains(&position) => None,
                _ => Some(id),
            }
        })
    }

    /// Adds a gap that starts at the [end of some entries](Self::end_of), in place of all that came after those.
    pub fn replace_from(&mut self, gap: Gap) {
        self.0.retain(|earlier| earlier.positions.start < gap.positions.start);
        self.0.push(gap);
    }

    /// Adds a gap, unless it would touch another.
    fn add_apart(&mut self, gap: Gap) {
        let index = self.0.partition_point(|earlier| earlier.positions.end < gap.positions.start);
        if self.0.get(index).is_none_or(|later| gap.positions.end < later.positions.start) {
            self.0.insert(index, gap);
        }
    }
}

/// The gaps that have been made lately, from the newest. A sequence with the same tokens needs them to find the pages after.
#[derive(Default)]
pub(super) struct RecentGaps(VecDeque<Gap>);

impl RecentGaps {
    pub fn remember(&mut self, gap: Gap) {
        self.0.truncate(MOST_REMEMBERED - 1);
        self.0.push_front(gap);
    }

    /// The gaps with which a sequence starts whose entries can be computed from `first_known` on. The drafter never has
    /// entries before `first_entry`. Its gaps among known positions are about to be filled, and are forgotten.
    pub fn recall(&mut self, target: &Sequence, first_entry: usize, first_known: usize) -> Gaps {
        let mut gaps = Gaps::default();
        self.0.retain(|gap| {
            let is_own =
                gap.positions.end <= target.ids.len() && Gap::new(gap.positions.clone(), target).key == gap.key;
            let is_needed = gap.positions.end <= first_known;
            if is_own && is_needed {
                gaps.add_apart(gap.clone());
            }
            !is_own || is_needed
        });
        if first_entry > 0 {
            gaps.add_apart(Gap::new(0..first_entry, target));
        }
        gaps
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::{Random, State};

    use super::*;
    use crate::sequence::Origin;

    fn target(ids: Vec<u32>) -> Sequence {
        let unsalted = Key::root(&[]);
        let state = State::default();
        let origin = Origin { unsalted, salt: None, adapter: None, state, context: 1000, has_shared_pool: false };
        let mut sequence = Sequence { ids, ..Sequence::new(origin) };
        sequence.add_keys();
        sequence
    }

    #[test]
    fn entries_are_the_positions_that_remain_and_a_later_sequence_has_the_same() {
        let mut random = Random(1);
        let whole = target((0..200).collect());
        for _ in 0..200 {
            let first_entry = random.below(2);
            let mut recent = RecentGaps::default();
            let mut gaps = recent.recall(&whole, first_entry, first_entry);
            let mut kept: Vec<usize> = (first_entry..200).collect();
            let mut first_known = first_entry;
            for _ in 0..random.below(6) {
                first_known += 2 + random.below(30);
                let computed = random.below(gaps.entries_before(first_known));
                let gap = Gap::new(gaps.end_of(computed)..first_known, &whole);
                recent.remember(gap.clone());
                gaps.replace_from(gap);
                kept.splice(computed.., first_known..200);
            }
            assert!((0..kept.len()).map(|entry| gaps.position_of(entry)).eq(kept.iter().copied()));
            assert!(
                (0..=200).all(|position| gaps.entries_before(position) == kept.partition_point(|&it| it < position))
            );
            let ids: Vec<u32> = gaps.marked_ids(&whole.ids, 0).collect();
            let follows = |entry: usize| kept[entry] == entry.checked_sub(1).map_or(0, |before| kept[before] + 1);
            assert!(ids.len() == kept.len() && (0..ids.len()).all(|at| (ids[at] == kept[at] as u32) == follows(at)));
            assert!(recent.recall(&whole, first_entry, first_known).marked_ids(&whole.ids, 0).eq(ids));

            // Other tokens have none of these gaps, and nor have the same once all their states have been known.
            let other = target((1..201).collect());
            assert_eq!(recent.recall(&other, 0, 200).entries_before(200), 200);
            recent.recall(&whole, 0, 0);
            assert_eq!(recent.recall(&whole, 0, 200).entries_before(200), 200);
        }
    }

    #[test]
    fn the_id_after_a_gap_depends_on_the_tokens_in_it() {
        let [one, other] = [[1, 2, 3], [1, 9, 3]].map(|ids| {
            let target = target(ids.into());
            Vec::from_iter(Gaps(vec![Gap::new(1..2, &target)]).marked_ids(&target.ids, 0))
        });
        assert!(one[0] == other[0] && one[1] != other[1]);
    }
}
