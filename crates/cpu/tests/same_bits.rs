use outcore_cpu::{Cpu, Isa};
use outcore_formats::BlockType;
use outcore_ops::probe::Probe;
use outcore_ops::{Pairing, Tier};

#[test]
fn threads_and_chunks_change_no_bit() {
    let probe = Probe {
        kinds: BlockType::ALL.to_vec(),
        width: 256,
        query_heads: 4,
        kv_heads: 2,
        head_size: 64,
        head_norms: true,
        pairing: Pairing::Halves,
        experts: Some((4, 2)),
        vocabulary: 43,
    };
    let run = |threads, steps: &[_]| probe.run(&mut Cpu::new(Isa::Scalar, threads).unwrap(), Tier::Ram, steps).unwrap();
    let whole = run(1, &[vec![(0, 19), (1, 3)]]);
    assert!(whole.iter().flatten().all(|logit| logit.is_normal()));
    assert_eq!(whole, run(3, &[vec![(0, 1)], vec![(1, 2), (0, 17)], vec![(0, 1), (1, 1)]]));
}
