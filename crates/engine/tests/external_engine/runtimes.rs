//! Several models, and several programs, on one GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use outcore::{Account, Bytes, Error, Options, Rig, Tier};
use outcore_ops::Limits;
use outcore_ops::tamper::Tamper;

use crate::common::runtimes::{Pair, digest};
use crate::fixtures::*;

#[test]
fn two_models_share_one_cards_budget_and_a_sleeping_one_leaves_its_vram() {
    let base = Options { vram: Some(Bytes::mib(256)), packing: false, ..lavapipe() };
    let pair = Pair::new(["llama", "qwen35moe"].map(|name| open(&tiny(name))), base, Tier::Vram);
    let [mut first, mut second] = pair.run_side_by_side(Tier::Vram);

    first.sleep().unwrap();
    let mut third = pair.load(0).unwrap();
    assert!(matches!(first.wake(None), Err(Error::Plan(_))) && first.is_asleep());
    assert_eq!([digest(&mut third), digest(&mut second)], pair.digests);
    drop(third);
    assert_eq!(digest(&mut first), pair.digests[0]);
    drop((first, second));
    assert_eq!(pair.runtime.reserved().vram, Bytes::ZERO);
}

#[derive(Default)]
struct Compilations(AtomicUsize);

impl Tamper for Compilations {
    fn before_compiling(&self, _: Limits) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn prefill_and_decode_each_keep_their_program() {
    let model = open(&tiny("qwen3moe"));
    let roomy =
        Options { vram: Some(Bytes::mib(256)), context: Some(128), ubatch: Some(65), packing: false, ..lavapipe() };
    let plan = planned(&model, &roomy).unwrap().plan().clone();
    let vram = Some(plan.bytes.vram - Bytes(held(&plan, Tier::Vram, &[Account::Experts]).0 / 4));
    let mut resident = load(&model, &roomy);

    let compilations = Arc::new(Compilations::default());
    use_rig(Rig { tamper: Some(compilations.clone()), ..usual_rig() });
    let mut engine = load(&model, &Options { vram, ..roomy });
    assert!(engine.plan().layout.prefill.is_some());
    for seed in 0..3 {
        let [found, expected] = [&mut engine, &mut resident].map(|engine| answer(engine, greedy(&seeded(seed, 65), 2)));
        assert_eq!(found.logits_digest, expected.logits_digest);
    }
    assert_eq!(compilations.0.load(Ordering::Relaxed), 2);
}
