//! Decides how many tokens each sequence gets in the next step.

/// While any sequence decodes, prompts get one part in this many of a full step, so that its tokens keep coming.
const BESIDE_DECODING: usize = 8;

/// What a sequence could compute in the next step.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub tokens: usize,
    /// One that decodes may have several tokens: those that its grammar has forced, or drafts that were right.
    pub decodes: bool,
}

/// Shares a step of up to `ubatch` tokens among requests. Decoding comes first. The `oldest` prompt gets half of the
/// prompts' room, so that shorter ones cannot keep it waiting.
pub(crate) fn share(work: &[Work], oldest: Option<usize>, ubatch: usize) -> Vec<usize> {
    let short = ubatch.div_ceil(BESIDE_DECODING);
    let decoders = work.iter().filter(|work| work.decodes).count();
    // A long run of forced tokens holds up other answers no more than a prompt does.
    let longest = if decoders > 1 { short } else { ubatch };
    let answers: Vec<usize> = work.iter().map(|it| if it.decodes { it.tokens.min(longest) } else { 0 }).collect();
    let mut shares = pack(&answers, ubatch);

    let mut room = if decoders == 0 { ubatch } else { short.min(ubatch - shares.iter().sum::<usize>()) };
    let mut prompts: Vec<usize> = work.iter().map(|it| if it.decodes { 0 } else { it.tokens }).collect();
    if let Some(oldest) = oldest {
        shares[oldest] = prompts[oldest].min(room / 2);
        prompts[oldest] -= shares[oldest];
        room -= shares[oldest];
    }
    shares.iter().zip(pack(&prompts, room)).map(|(first, rest)| first + rest).collect()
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

    use super::{Work, pack, share};

    fn prompt(tokens: usize) -> Work {
        Work { tokens, decodes: false }
    }

    fn answer(tokens: usize) -> Work {
        Work { tokens, decodes: true }
    }

    #[test]
    fn a_prompt_gets_short_chunks_while_others_decode() {
        assert_eq!(share(&[prompt(9000), prompt(0)], Some(0), 4096), [4096, 0]);
        assert_eq!(share(&[prompt(9000), answer(1), answer(1)], Some(0), 4096), [512, 1, 1]);
        assert_eq!(share(&[5000, 9000, 40].map(prompt), Some(1), 4096), [2008, 2048, 40]);
        assert_eq!(share(&[prompt(9000), answer(1)], Some(0), 2), [1, 1]);
        assert_eq!(share(&[prompt(9000), answer(7)], Some(0), 4096), [512, 7]);
        assert_eq!(share(&[answer(3000), answer(1)], None, 4096), [512, 1]);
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
