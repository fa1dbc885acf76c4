//! Experts and KV trade VRAM in place.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use outcore::{Account, BlockType, Bytes, Engine, KvType, Model, Numerics, Options, Plan, Rates, Restored, Rig, Tier};
use outcore_ops::tamper::Tamper;
use outcore_ops::{Error, Limits, MemoryId, Move, Random, SlabId};

use crate::fixtures::*;

const LONG: usize = 9000;

/// What a back end has been asked for.
#[derive(Default)]
struct Calls {
    vram: HashMap<SlabId, usize>,
    peak_vram: usize,
    compilations: usize,
    /// So many allocations of VRAM succeed before one is refused.
    until_refusal: Option<usize>,
    refusals: usize,
    /// The copies that are to fail, of those that take a whole block out of VRAM.
    failing_copies: usize,
}

#[derive(Default)]
struct Watcher(Mutex<Calls>);

impl Tamper for Watcher {
    fn before_allocation(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        if memory.tier() != Tier::Vram {
            return Ok(());
        }
        let mut calls = self.0.lock().unwrap();
        if calls.until_refusal.take_if(|left| *left == 0).is_some() {
            calls.refusals += 1;
            return Err(Error::OutOfMemory { memory, bytes });
        }
        calls.until_refusal = calls.until_refusal.map(|left| left - 1);
        assert_eq!(calls.vram.insert(slab, bytes), None);
        calls.peak_vram = calls.peak_vram.max(calls.vram.values().sum());
        Ok(())
    }

    fn after_release(&self, slab: SlabId) {
        self.0.lock().unwrap().vram.remove(&slab);
    }

    fn before_copy(&self, moves: &mut Vec<Move>) -> Result<(), Error> {
        let mut calls = self.0.lock().unwrap();
        let is_whole_slab = |it: &Move| calls.vram.get(&it.from.slab) == Some(&it.bytes);
        if calls.failing_copies > 0 && moves.iter().any(is_whole_slab) {
            calls.failing_copies -= 1;
            return Err(Error::DriverFull("copy"));
        }
        Ok(())
    }

    fn before_compiling(&self, _: Limits) {
        self.0.lock().unwrap().compilations += 1;
    }
}

/// A model whose experts do not all fit in VRAM, and its twin on the CPU.
struct Trader {
    engine: Engine,
    on_cpu: Engine,
    /// A saved state.
    long_prompt: Vec<u8>,
    watcher: Arc<Watcher>,
    budget: Bytes,
}

impl Trader {
    fn new(model: &Model) -> Self {
        Self::with(model, |roomy| held(roomy, Tier::Vram, &[Account::Experts]).0 / 3)
    }

    /// `lacking` gives the bytes by which VRAM is too small for all that a roomy plan has there.
    fn with(model: &Model, lacking: fn(&Plan) -> u64) -> Self {
        // The KV is small enough to need only the experts' VRAM, and none of the dense rows'.
        let small_kv = Options { cache_type_k: KvType::Q4_0, cache_type_v: KvType::Q4_0, ..cpu() };
        let base = Options { context: Some(LONG + 100), numerics: Numerics::Portable, ..small_kv };
        let mut on_cpu = load(model, &base);
        let state = saved_prompt(&mut on_cpu, &seeded(1, LONG));

        let gpu = Options { device: lavapipe().device, ubatch: Some(80), vram: Some(Bytes::mib(1024)), ..base };
        let roomy = planned(model, &gpu).unwrap().plan().clone();
        let budget = roomy.bytes.vram - Bytes(lacking(&roomy));
        let watcher = Arc::new(Watcher::default());
        // Steps are taken to be so slow that a trade pays at once.
        let rates = Rates { vram: Some(1e6), link: Some(1e3), cpu: Some(1e5), together: None, ..SERVER };
        use_rig(Rig { rates: Some(rates), tamper: Some(watcher.clone()), ..usual_rig() });
        let engine = load(model, &Options { vram: Some(budget), ..gpu });
        Self { engine, on_cpu, long_prompt: state, watcher, budget }
    }

    /// Lavapipe would take minutes to compute the long prompt, so its KV is restored first.
    fn ask_after_long_prompt(&mut self) -> Bytes {
        let Restored::Sequence(restored) = self.engine.restore(&mut &self.long_prompt[..]).unwrap() else { panic!() };
        self.engine.release(restored);
        self.ask(&seeded(1, LONG))
    }

    fn calls<T>(&self, look: impl FnOnce(&mut Calls) -> T) -> T {
        look(&mut self.watcher.0.lock().unwrap())
    }

    /// Checks an answer against the CPU's, and returns the VRAM that experts have after it.
    fn ask(&mut self, prompt: &[u32]) -> Bytes {
        let [found, expected] = [&mut self.engine, &mut self.on_cpu].map(|engine| answer(engine, greedy(prompt, 20)));
        assert_eq!(found.logits_digest, expected.logits_digest);
        held(self.engine.plan(), Tier::Vram, &[Account::Experts])
    }

    fn assert_within_budget_and_nothing_leaks(self) {
        drop(self.engine);
        let calls = self.watcher.0.lock().unwrap();
        assert!(Bytes::of(calls.peak_vram) <= self.budget && calls.vram.is_empty());
    }
}

fn model() -> (Conversions, Model) {
    let files = Conversions::of(&tiny("deepmoe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    (files, model)
}

#[test]
fn experts_and_kv_trade_vram_with_no_new_layout() {
    let (_files, model) = model();
    let mut trader = Trader::new(&model);
    let at_first = trader.ask(&seeded(2, 70));
    let compilations = trader.calls(|calls| calls.compilations);
    assert!(trader.ask_after_long_prompt() < at_first);
    assert_eq!(trader.ask(&seeded(3, 70)), at_first);
    assert_eq!(trader.calls(|calls| calls.compilations), compilations, "a new layout compiles its programs again");

    // Blocks are parked and come back like any other VRAM.
    trader.engine.sleep().unwrap();
    assert_eq!(trader.ask(&seeded(4, 70)), at_first);
    trader.assert_within_budget_and_nothing_leaks();
}

#[test]
fn trades_whose_vram_is_refused_lose_no_answer() {
    let (_files, model) = model();
    let mut trader = Trader::new(&model);
    let mut random = Random(1);
    for round in 0..4 {
        trader.calls(|calls| calls.until_refusal = Some(random.below(2)));
        if round % 2 == 0 {
            trader.ask_after_long_prompt()
        } else {
            trader.ask(&seeded(round, 10))
        };
    }
    assert!(trader.calls(|calls| calls.refusals) >= 2);
    trader.assert_within_budget_and_nothing_leaks();
}

#[test]
fn a_trade_that_fails_is_not_tried_again_at_every_step() {
    let files = Conversions::of(&tiny("deep"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let mut trader = Trader::with(&model, |roomy| held(roomy, Tier::Vram, &[Account::Context]).0 / 4);
    trader.calls(|calls| calls.failing_copies = 100);
    trader.ask_after_long_prompt();
    assert_eq!(trader.calls(|calls| calls.failing_copies), 99);
    trader.assert_within_budget_and_nothing_leaks();
}
