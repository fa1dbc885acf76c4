//! Decides how many tokens each sequence gets in the next step.

/// Shares `room` tokens among sequences that each have `pending` to compute. Those with the fewest go first, so that a
/// long prompt never holds up the decoding of others, and equals go in order.
pub(crate) fn pack(pending: &[usize], mut room: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..pending.len()).collect();
    order.sort_by_key(|&sequence| pending[sequence]);
    let mut shares = vec![0; pending.len()];
    for sequence in order {
        shares[sequence] = pending[sequence].min(room);
        room -= shares[sequence];
    }
    shares
}

#[cfg(test)]
mod tests {
    use outcore_ops::probe::Random;

    use super::pack;

    #[test]
    fn steps_are_as_full_as_they_can_be_and_decoding_comes_first() {
        let mut random = Random(1);
        for _ in 0..2000 {
            let pending: Vec<usize> = (0..random.below(8)).map(|_| [0, 1, random.below(40)][random.below(3)]).collect();
            let room = 1 + random.below(30);
            let shares = pack(&pending, room);
            assert_eq!(shares.iter().sum::<usize>(), room.min(pending.iter().sum()));
            let pairs = || pending.iter().copied().zip(shares.iter().copied());
            assert!(pairs().all(|(pending, share)| share <= pending));
            assert!(!pairs().any(|pair| pair == (1, 0)) || pairs().all(|(pending, share)| pending == 1 || share == 0));
        }
    }
}
