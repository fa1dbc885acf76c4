//! Many sequences with a common start, on lavapipe too.

use outcore::{Options, SequenceId};

use crate::fixtures::*;

#[test]
fn sixty_four_together_have_their_lone_bits_and_compute_a_common_start_once() {
    let model = open(&tiny("qwen3"));
    for device in [cpu(), lavapipe()] {
        let prompt = |index: usize| {
            [seeded(0, 140), seeded(1 + index as u64 % 4, index % 4 * 60), seeded(9, index / 4)].concat()
        };
        let mut engine = load(&model, &Options { parallel: 64, ubatch: Some(256), ..device.clone() });
        let ids: Vec<SequenceId> = (0..64).map(|_| engine.sequence().unwrap()).collect();
        (0..64).for_each(|index| engine.submit(ids[index], greedy(&prompt(index), 6)).unwrap());
        let answers = run_all(&mut engine, &ids);
        assert_eq!(answers.iter().filter(|answer| answer.cached_tokens < 128).count(), 1);
        for index in [0, 7, 33, 62] {
            let lone = answer(&mut load(&model, &device), greedy(&prompt(index), 6));
            assert_eq!((lone.cached_tokens, &lone.logits_digest), (0, &answers[index].logits_digest));
        }
    }
}
