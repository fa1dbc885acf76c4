//! Memory changes hands at random between the steps of mixed requests, while the back end fails now and then.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use outcore::{Account, BlockType, Bytes, Engine, Model, Numerics, Options, Rates, Request, Rig, SequenceId, Tier};
use outcore_ops::tamper::Tamper;
use outcore_ops::{Error, MemoryId, Move, Random, SlabId};

use crate::fixtures::*;

const CONTEXT: usize = 16_000;
const SEQUENCES: usize = 3;

/// What a back end holds, and its chances to fail.
struct Machine {
    slabs: HashMap<SlabId, (MemoryId, usize)>,
    peak_vram: usize,
    peak_ram: usize,
    peak_pinned: usize,
    /// `None` during the load.
    random: Option<Random>,
    page_bytes: usize,
    failures: usize,
}

struct Unreliable(Mutex<Machine>);

impl Machine {
    fn fails(&mut self, once_in: usize) -> Result<(), Error> {
        let fails = self.random.as_mut().is_some_and(|random| random.below(once_in) == 0);
        self.failures += usize::from(fails);
        if fails { Err(Error::DriverFull("go on")) } else { Ok(()) }
    }

    fn held(&self, counts: impl Fn(MemoryId) -> bool) -> usize {
        self.slabs.values().filter(|slab| counts(slab.0)).map(|slab| slab.1).sum()
    }
}

impl Tamper for Unreliable {
    fn before_allocation(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), Error> {
        let mut machine = self.0.lock().unwrap();
        machine.fails(80)?;
        assert_eq!(machine.slabs.insert(slab, (memory, bytes)), None);
        machine.peak_vram = machine.peak_vram.max(machine.held(|it| it.tier() == Tier::Vram));
        machine.peak_ram = machine.peak_ram.max(machine.held(|it| it.tier() == Tier::Ram));
        machine.peak_pinned = machine.peak_pinned.max(machine.held(|it| it == MemoryId::Pinned));
        Ok(())
    }

    fn after_release(&self, slab: SlabId) {
        self.0.lock().unwrap().slabs.remove(&slab);
    }

    /// A failed copy of pages loses the device, so only those of weights fail.
    fn before_copy(&self, moves: &mut Vec<Move>) -> Result<(), Error> {
        let mut machine = self.0.lock().unwrap();
        if moves.iter().any(|it| it.bytes != machine.page_bytes) { machine.fails(20) } else { Ok(()) }
    }

    fn before_step(&self) -> Result<(), Error> {
        self.0.lock().unwrap().fails(30)
    }
}

fn weights_in_memory(engine: &Engine) -> [Bytes; 2] {
    let accounts = engine.plan().layout.arena.accounts();
    [Tier::Vram, Tier::Ram].map(|tier| {
        let weights =
            accounts.iter().filter(|it| it.tier == tier && matches!(it.account, Account::Weights | Account::Experts));
        weights.map(|it| it.bytes).sum()
    })
}

fn shake(model: &Model, options: &Options, seed: u64) {
    let machine = Machine {
        slabs: HashMap::new(),
        peak_vram: 0,
        peak_ram: 0,
        peak_pinned: 0,
        random: None,
        page_bytes: 0,
        failures: 0,
    };
    let unreliable = Arc::new(Unreliable(Mutex::new(machine)));
    let mut lone = load(model, &Options { context: Some(400), numerics: Numerics::Portable, ..cpu() });
    // PCIe is taken to be so slow that KV is worth the VRAM of any weights.
    let rates = Rates { link: Some(1e6), cpu: Some(1e8), together: None, ..SERVER };
    use_rig(Rig { rates: Some(rates), tamper: Some(unreliable.clone()), ..usual_rig() });
    let mut engine = load_noting(model, options);
    use_rig(usual_rig());
    let budgets = engine.plan().budgets;
    let outside_slabs = engine.plan().accounts.iter().filter(|it| it.tier == Tier::Ram && !it.account.is_in_slabs());
    let ram_for_slabs = budgets.ram - outside_slabs.map(|it| it.bytes).sum();
    {
        let mut machine = unreliable.0.lock().unwrap();
        machine.random = Some(Random(seed));
        machine.page_bytes = engine.plan().layout.page_bytes;
    }

    let mut random = Random(seed);
    let mut running: Vec<(SequenceId, Request)> = Vec::new();
    let mut answered = 0;
    let mut changes = 0;
    while answered < 12 {
        if running.len() < SEQUENCES && random.below(2) == 0 {
            let request = greedy(
                &seeded(random.below(3) as u64, 1 + (random.below(200) >> random.below(3))),
                2 + random.below(8),
            );
            let id = engine.sequence().unwrap();
            engine.submit(id, request.clone()).unwrap();
            running.push((id, request));
        }
        let before = weights_in_memory(&engine);
        match random.below(12) {
            0..6 => engine.rebalance_for(random.below(SEQUENCES * CONTEXT) >> random.below(3)),
            6 => drop(engine.sleep()),
            _ => {}
        }
        assert!(engine.step().err().is_none_or(|error| !error.is_fatal()));
        changes += usize::from(weights_in_memory(&engine) != before);
        for (id, request) in running.extract_if(.., |it| !engine.is_running(it.0)).collect::<Vec<_>>() {
            assert_eq!(
                engine.finish(id).unwrap().logits_digest,
                answer(&mut lone, request).logits_digest,
                "seed {seed}"
            );
            engine.release(id);
            answered += 1;
        }
    }
    drop(engine);
    let machine = unreliable.0.lock().unwrap();
    assert!(changes >= 3 && machine.failures > 0, "{changes} changes and {} failures", machine.failures);
    assert!(Bytes::of(machine.peak_vram) <= budgets.vram && Bytes::of(machine.peak_ram) <= ram_for_slabs);
    assert!(options.max_pinned.is_none_or(|most| Bytes::of(machine.peak_pinned) <= most));
    assert!(machine.slabs.is_empty());
}

fn base() -> Options {
    Options { context: Some(CONTEXT), ubatch: Some(160), parallel: SEQUENCES, numerics: Numerics::Portable, ..cpu() }
}

fn seeds() -> std::ops::Range<u64> {
    0..if std::env::var_os("OUTCORE_TEST_THOROUGH").is_some() { 20 } else { 1 }
}

#[test]
fn blocks_of_vram_move_on_lavapipe() {
    // With all its weights in VRAM at first, a model has no host copies.
    for (name, fits) in [("deep", true), ("deep", false), ("deepmoe", true), ("deepmoe", false), ("qwen35moe", false)] {
        let files = Conversions::of(&tiny(name));
        let model = open(&files.by_us(BlockType::Q8_0));
        let gpu = Options { device: lavapipe().device, vram: Some(Bytes::mib(1024)), ..base() };
        let roomy = planned(&model, &gpu).unwrap().plan().clone();
        let weights = held(&roomy, Tier::Vram, &[Account::Weights, Account::Experts]);
        let context = held(&roomy, Tier::Vram, &[Account::Context]);
        let rest = roomy.bytes.vram - context - weights;
        let vram = if fits { rest + weights + Bytes(context.0 / 7) } else { Bytes(rest.0 * 3 / 2) + weights };
        let options = Options { vram: Some(vram), ..gpu };
        assert_eq!(planned(&model, &options).unwrap().plan().outside_vram == Bytes::ZERO, fits, "{name}");
        seeds().for_each(|seed| shake(&model, &options, seed));
        if !fits {
            let limited = Options { max_pinned: Some(rest + Bytes(weights.0 / 3)), ..options };
            assert!(planned(&model, &limited).unwrap().plan().pageable > Bytes::ZERO, "{name}");
            seeds().for_each(|seed| shake(&model, &limited, seed));
        }
    }
}

#[test]
fn ram_changes_hands_on_the_cpu() {
    for name in ["deep", "deepmoe", "qwen35moe"] {
        let files = Conversions::of(&tiny(name));
        let model = open(&files.by_us(BlockType::Q8_0));
        let roomy = planned(&model, &base()).unwrap().plan().clone();
        let weights = held(&roomy, Tier::Ram, &[Account::Weights, Account::Experts]);
        let ram = roomy.minimum_bytes.ram + Bytes(weights.0 / 4);
        seeds().for_each(|seed| shake(&model, &Options { ram: Some(ram), ..base() }, seed));
    }
}
