//! Guesses that what followed the last few tokens before will follow them again.

use std::collections::HashMap;

use outcore_ops::Random;

use super::acceptance::KINDS;
use super::drafter::Guess;
use crate::sequence::SequenceId;

/// The lengths that are looked up, from the longest down.
const ORDERS: [usize; 4] = [8, 4, 2, 1];
/// The least length of a match for each kind of guess.
const LENGTHS: [usize; KINDS] = [1, 2, 3, 4, 5, 8, 16];

/// Where each run of tokens last ended.
#[derive(Default)]
struct Index {
    ends: HashMap<u32, u32>,
    /// The last end that it has.
    reached: usize,
}

fn hash(ids: &[u32]) -> u32 {
    ids.iter().fold(ids.len() as u64, |key, &id| Random(key << 32 ^ key >> 32 ^ u64::from(id)).bits()) as u32
}

/// The hashes of the runs at the end of `ids`.
fn tails(ids: &[u32]) -> impl Iterator<Item = u32> {
    ORDERS.into_iter().filter_map(|order| Some(hash(&ids[ids.len().checked_sub(order)?..])))
}

impl Index {
    /// `ids` may only have grown since the last call. A match that reaches their end goes round again.
    fn guesses(&mut self, ids: &[u32], most: usize) -> Vec<Guess> {
        for end in self.reached + 1..ids.len() {
            self.ends.extend(tails(&ids[..end]).map(|key| (key, end as u32)));
            self.reached = end;
        }
        let Some(end) = tails(ids).find_map(|key| self.ends.get(&key).map(|&end| end as usize)) else { return vec![] };
        let alike = ids[..end].iter().rev().zip(ids.iter().rev()).take(LENGTHS[LENGTHS.len() - 1]);
        let matched = alike.take_while(|(old, new)| old == new).count();
        let guess = |(&id, length)| Guess { id, kind: LENGTHS[1..].partition_point(|&least| least <= length) };
        ids[end..].iter().cycle().zip(matched..matched + most).map(guess).collect()
    }
}

#[derive(Default)]
pub(super) struct Ngram {
    indexes: HashMap<SequenceId, Index>,
}

impl Ngram {
    pub fn guesses(&mut self, id: SequenceId, ids: &[u32], most: usize) -> Vec<Guess> {
        self.indexes.entry(id).or_default().guesses(ids, most)
    }

    /// Comes when a sequence's tokens may do anything but grow.
    pub fn forget(&mut self, id: SequenceId) {
        self.indexes.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_last_of_the_longest_matches() {
        let mut random = Random(1);
        for _ in 0..50 {
            let (mut index, mut ids, letters) = (Index::default(), vec![0], 2 + random.below(9));
            while ids.len() < 200 {
                ids.extend((0..random.below(3)).map(|_| random.below(letters) as u32));
                let tail = |order: usize| ids.get(ids.len().checked_sub(order)?..);
                let last = |tail: &[u32]| (1..ids.len()).rev().find(|&end| ids[..end].ends_with(tail));
                let end = ORDERS.into_iter().filter_map(tail).find_map(last).unwrap_or(ids.len());
                let expected: Vec<u32> = ids[end..].iter().cycle().take(5).copied().collect();
                assert_eq!(index.guesses(&ids, 5).iter().map(|guess| guess.id).collect::<Vec<_>>(), expected);
            }
        }
    }

    #[test]
    fn a_longer_match_is_of_a_likelier_kind() {
        let guesses = Index::default().guesses(&[1, 2, 3, 4, 5, 6, 7, 9, 2, 3], 5);
        assert_eq!(
            guesses.iter().map(|it| (it.id, it.kind)).collect::<Vec<_>>(),
            [(4, 1), (5, 2), (6, 3), (7, 4), (9, 4)]
        );
    }
}
