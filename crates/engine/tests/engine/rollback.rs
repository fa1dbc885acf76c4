//! Every kind of state takes the drafts that were right and no others, and no token is computed twice.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use outcore::{Bench, Draft, Notice, Options, Rig, Speculation};
use outcore_ops::tamper::Tamper;

use crate::common::drafts::*;
use crate::fixtures::*;

#[test]
fn a_benchmarks_guesses_are_right_at_the_assumed_rate_and_change_no_bit() {
    let model = open(&tiny("qwen35"));
    let bench = Bench { pp: 40, warm: 0, tg: 300, ..Bench::default() };
    let setup = |options: &Options| planned(&model, options);
    let run = |options| bench.with_drafts(&[0.0, 0.75, 1.0], &model, &options, &setup, &mut |_, _| Continue(()));
    let rows = run(drafting(Draft::Mtp, 1, cpu())).unwrap();
    for row in &rows {
        let Speculation { drafted, accepted, passes, computed } = row.speculation;
        assert_eq!((&row.logits_digest, computed), (&rows[0].logits_digest, passes + drafted));
        let assumed = row.assumed_acceptance.unwrap_or(0.0) * drafted as f64;
        assert!((accepted as f64 - assumed).abs() <= 0.1 * assumed && passes + accepted == 300, "{row:?}");
    }
    assert_refused(run(drafting(Draft::Ngram, 1, cpu())), "there is none");
}

#[test]
fn drafts_go_on_beside_a_prompt() {
    let model = open(&tiny("qwen35"));
    let [plain, drafted] = [drafting(Draft::Off, 0, cpu()), with_model("qwen35", 3, cpu())].map(|options| {
        let mut engine = load(&model, &Options { ubatch: Some(64), ..options });
        let [answering, reading] = [(); 2].map(|()| engine.sequence().unwrap());
        engine.submit(answering, greedy(&seeded(1, 9), 60)).unwrap();
        engine.step().unwrap();
        engine.submit(reading, greedy(&seeded(2, 200), 5)).unwrap();
        (0..10).for_each(|_| drop(engine.step().unwrap()));
        assert_eq!(engine.tokens(reading).unwrap().len(), 200);
        (engine.tokens(answering).unwrap().len() - 9, run_all(&mut engine, &[answering, reading]))
    });
    assert_eq!([plain.0, drafted.0], [11, 41]);
    plain.1.iter().zip(&drafted.1).for_each(|(plain, drafted)| assert_eq!(outcome(drafted), outcome(plain)));
}

/// Fails the third time that drafts are to be kept.
struct FailsOnce(AtomicUsize);

impl Tamper for FailsOnce {
    fn before_keeping(&self) -> Result<(), outcore_ops::Error> {
        if self.0.fetch_add(1, Ordering::Relaxed) == 2 { Err(outcore_ops::Error::DriverFull("submit")) } else { Ok(()) }
    }
}

#[test]
fn a_state_that_fails_to_take_its_drafts_costs_only_time() {
    let model = open(&tiny("qwen35"));
    let expected = answer(&mut load(&model, &cpu()), greedy(&seeded(1, 50), 30));
    use_rig(Rig { tamper: Some(Arc::new(FailsOnce(AtomicUsize::new(0)))), ..usual_rig() });
    let mut engine = load(&model, &with_model("qwen35", 3, cpu()));
    assert_eq!(outcome(&answer(&mut engine, greedy(&seeded(1, 50), 30))), outcome(&expected));
    assert!(matches!(engine.take_notices()[..], [Notice::DraftsNotKept { .. }]));
}
