//! Decides how many tokens each sequence gets in the next step.

/// While any sequence decodes, prompts get one part in this many of a full step, so that its tokens keep coming.
const BESIDE_DECODING: usize = 8;

/// Shares a step of up to `ubatch` tokens among requests. The `oldest` prompt gets half of what decoding leaves, so
/// that shorter ones cannot keep it waiting.
pub(crate) fn share(pending: &[usize], oldest: Option<usize>, ubatch: usize) -> Vec<usize> {
    let decoding = pending.iter().filter(|&&tokens| tokens == 1).count();
    let room = if decoding == 0 { ubatch } else { ubatch.min(decoding + ubatch.div_ceil(BESIDE_DECODING)) };
    let Some(oldest) = oldest else { return pack(pending, room) };
    let (first, mut rest) = ((room.saturating_sub(decoding) / 2).min(pending[oldest] - 1), pending.to_vec());
    rest[oldest] -= first;
    let mut shares = pack(&rest, room - first);
    shares[oldest] += first;
    shares
}

/// How many pages a prompt may take from the cache on disk before one step.
pub(crate) fn restored(most: usize, decoding: bool) -> usize {
    if decoding { most.div_ceil(BESIDE_DECODING) } else { most }
}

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
    use outcore_ops::Random;

    use super::{pack, share};

    #[test]
    fn a_prompt_gets_short_chunks_while_others_decode() {
        assert_eq!(share(&[9000, 0], Some(0), 4096), [4096, 0]);
        assert_eq!(share(&[9000, 1, 1], Some(0), 4096), [512, 1, 1]);
        assert_eq!(share(&[5000, 9000, 40], Some(1), 4096), [2008, 2048, 40]);
        assert_eq!(share(&[9000, 1], Some(0), 2), [1, 1]);
    }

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
