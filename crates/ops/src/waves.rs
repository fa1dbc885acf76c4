//! Sorts copies that must seem to happen in order into *waves*, within which they may happen at once.

use std::collections::BTreeMap;

use crate::{Move, Place};

/// An extent that earlier copies have used, and the first waves in which it may be read and be written.
#[derive(Clone, Copy)]
struct Use {
    bytes: usize,
    readable_from: usize,
    writable_from: usize,
}

/// Each wave must end before the next starts. Copies that go on from one another are joined.
pub fn waves(moves: &[Move]) -> Vec<Vec<Move>> {
    let mut waves: Vec<Vec<Move>> = Vec::new();
    let mut uses: BTreeMap<Place, Use> = BTreeMap::new();
    let mut floor = 0;
    for &copy @ Move { from, to, bytes } in moves {
        // Pages and slots are either the same or apart. Anything else waits for all before it.
        let overlaps_in_part = |place: Place| {
            let last_before_end = uses.range(..place.after(bytes)).next_back();
            last_before_end
                .is_some_and(|(&other, it)| other.after(it.bytes) > place && (other, it.bytes) != (place, bytes))
        };
        if overlaps_in_part(from) || overlaps_in_part(to) {
            uses.clear();
            floor = waves.len();
        }
        let unused = Use { bytes, readable_from: floor, writable_from: floor };
        let source = *uses.get(&from).unwrap_or(&unused);
        let wave = source.readable_from.max(uses.get(&to).unwrap_or(&unused).writable_from);
        uses.insert(from, Use { writable_from: source.writable_from.max(wave + 1), ..source });
        uses.insert(to, Use { bytes, readable_from: wave + 1, writable_from: wave + 1 });
        waves.resize(waves.len().max(wave + 1), Vec::new());
        waves[wave].push(copy);
    }
    for wave in &mut waves {
        wave.sort_unstable_by_key(|copy| copy.from);
        wave.dedup_by(|next, last| {
            let goes_on = (last.from.after(last.bytes), last.to.after(last.bytes)) == (next.from, next.to);
            last.bytes += if goes_on { next.bytes } else { 0 };
            goes_on
        });
    }
    waves
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Random, SlabOwner};

    #[test]
    fn waves_give_what_copies_in_order_give() {
        let slab = SlabOwner::unique().slab(0);
        let mut random = Random(1);
        for _ in 0..500 {
            let is_ragged = random.below(2) == 0;
            let mut copy = |_| {
                let bytes = if is_ragged { 1 + random.below(4) } else { 4 };
                let first = random.below(16);
                let second = (first + 1 + random.below(15)) % 16;
                let [from, to] = [first, second].map(|at| Place { slab, offset: 4 * at + random.below(5 - bytes) });
                Move { from, to, bytes }
            };
            let moves: Vec<Move> = (0..20).map(&mut copy).collect();
            let apply = |memory: &mut Vec<u8>, it: &Move| {
                memory.copy_within(it.from.offset..it.from.offset + it.bytes, it.to.offset)
            };
            let mut expected = Vec::from_iter(0..64);
            let mut forwards = expected.clone();
            let mut backwards = expected.clone();
            moves.iter().for_each(|it| apply(&mut expected, it));
            for wave in waves(&moves) {
                wave.iter().for_each(|it| apply(&mut forwards, it));
                wave.iter().rev().for_each(|it| apply(&mut backwards, it));
            }
            assert!(forwards == expected && backwards == expected, "{moves:?}");
        }
    }

    #[test]
    fn pages_that_make_way_and_are_overwritten_take_two_copies() {
        let owner = SlabOwner::unique();
        let page = |slab, index: usize| Place { slab: owner.slab(slab), offset: index * 256 };
        let pair = |at| [(0, 1), (2, 0)].map(|(from, to)| Move { from: page(from, at), to: page(to, at), bytes: 256 });
        let whole = pair(0).map(|first| vec![Move { bytes: 100 * 256, ..first }]);
        assert_eq!(waves(&(0..100).flat_map(pair).collect::<Vec<_>>()), whole);
    }
}
