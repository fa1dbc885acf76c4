//! Every way that weights reach a kernel gives the bits that they give from VRAM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::ControlFlow::Continue;
use std::sync::{Arc, Mutex};

use outcore::{
    Account, BackendError, Bench, BenchReport, BlockType, Bytes, Model, Notice, Numerics, Options, Plan, Rates, Rig,
    Setup, Tier,
};
use outcore_ops::tamper::Tamper;
use outcore_ops::{MemoryId, SlabId};
use tempfile::TempDir;

use crate::fixtures::*;

/// The CPU alone is as fast as the CPU and the link together.
const DESKTOP: Rates = Rates { link: Some(12e9), cpu: Some(45e9), together: Some([9e9, 36e9]), ..SERVER };

/// Two chunks that borrow VRAM, the rest of the prompt in a small step, and steps of `step_tokens`.
fn bench(step_tokens: usize) -> Bench {
    Bench { pp: 140, tg: 12 / step_tokens, step_tokens, ..untimed() }
}

fn setup(model: &Model, options: &Options, step_tokens: usize) -> Setup {
    planned_bench(&bench(step_tokens), model, &Options { ubatch: Some(65), ..options.clone() }).unwrap()
}

fn plan(model: &Model, options: &Options) -> Plan {
    setup(model, options, 1).plan().clone()
}

fn report(model: &Model, options: &Options, step_tokens: usize) -> BenchReport {
    bench(step_tokens).run(setup(model, options, step_tokens), &mut |_, _| Continue(())).unwrap()
}

/// Budgets that hold this many hundredths of the weights in VRAM, beside both scratches, and in RAM.
fn holding(model: &Model, options: &Options, vram: u64, ram: Option<u64>) -> Options {
    let roomy = plan(model, &Options { vram: Some(Bytes::mib(1024)), ..options.clone() });
    let weights = held(&roomy, Tier::Vram, &[Account::Weights, Account::Experts]).0;
    let vram = Bytes(roomy.minimum_bytes.vram.0 * 9 / 4 + weights * vram / 100);
    let options = Options { vram: Some(vram), ..options.clone() };
    let split = plan(model, &options);
    let others = split.bytes.ram - held(&split, Tier::Ram, &[Account::Weights, Account::Experts]);
    Options { ram: ram.map(|ram| others + Bytes(weights * ram / 100)), ..options }
}

/// The hundredths for [`holding`], the rates if the CPU may help, and whether decoding uses link, CPU and disk.
type Case = (u64, Option<u64>, Option<Rates>, [bool; 3]);

fn check(model: &Model, base: &Options, cases: &[Case]) {
    use_rates(SERVER);
    let resident = report(model, &Options { vram: Some(Bytes::mib(1024)), ..base.clone() }, 1);
    assert_eq!(resident.bytes_per_token.link + resident.bytes_per_token.cpu, Bytes::ZERO);
    for (index, &(vram, ram, shared, paths)) in cases.iter().enumerate() {
        use_rates(shared.unwrap_or(SERVER));
        let options = Options { cpu_share: shared.is_some(), ..base.clone() };
        let options = holding(model, &options, vram, ram);
        assert!(plan(model, &options).layout.prefill.as_ref().is_some_and(|phase| phase.weight_staging.is_some()));
        let found = report(model, &options, [1, 6, 3][index % 3]);
        let traffic = found.bytes_per_token;
        assert_eq!(found.logits_digest, resident.logits_digest, "case {index}");
        assert_eq!([traffic.link, traffic.cpu, traffic.disk].map(|bytes| bytes > Bytes::ZERO), paths, "case {index}");
        assert!(found.peak_bytes.vram <= options.vram.unwrap());
        assert_eq!(matches!(found.notices[..], [Notice::OnDisk(_)]), paths[2], "case {index}: {:?}", found.notices);
    }
}

#[test]
fn dense_rows_in_every_tier() {
    let files = Conversions::of(&tiny("deep"));
    let cases = [
        (45, None, None, [true, false, false]),
        (45, None, Some(SERVER), [true, true, false]),
        (45, None, Some(DESKTOP), [false, true, false]),
        (45, Some(70), None, [true, false, true]),
        (45, Some(70), Some(DESKTOP), [true, true, true]),
    ];
    check(&open(&files.by_us(BlockType::Q8_0)), &lavapipe(), &cases);
}

#[test]
fn experts_in_every_tier() {
    let files = Conversions::of(&tiny("deepmoe"));
    let cases = [
        (25, None, None, [true, false, false]),
        (25, None, None, [true, false, false]),
        (25, None, Some(DESKTOP), [true, true, false]),
        (25, None, Some(DESKTOP), [true, true, false]),
        (25, None, Some(Rates { op_seconds: 0.0, ..SERVER }), [true, true, false]),
        (60, Some(75), Some(DESKTOP), [false, true, false]),
        (60, Some(75), None, [true, false, false]),
        (40, Some(95), None, [true, false, false]),
        (20, Some(50), None, [true, false, true]),
        (20, Some(50), Some(DESKTOP), [false, true, true]),
    ];
    check(&open(&files.by_us(BlockType::Q4_0)), &lavapipe(), &cases);
}

/// A tiny model whose embeddings are so large that, as in a trained model, a layer changes the stream only a little.
fn with_steady_stream(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let header_bytes = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let (header, data) = bytes[8..].split_at_mut(header_bytes);
    let tensor = &serde_json::from_slice::<serde_json::Value>(header).unwrap()["model.embed_tokens.weight"];
    let [start, end] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
    assert_eq!(tensor["dtype"], "BF16");
    // This adds 8 to each exponent.
    data[start + 1..end].iter_mut().step_by(2).for_each(|high| *high += 4);
    fs::write(&path, bytes).unwrap();
    folder
}

/// Blind guesses would come true too rarely to be read, so this needs the right input for the right routers.
#[test]
fn experts_on_disk_are_read_ahead_by_every_back_end() {
    let source = with_steady_stream("deepmoe");
    let files = Conversions::of(source.path());
    let model = open(&files.by_us(BlockType::Q4_0));
    let bench = Bench { pp: 4, warm: 24, tg: 16, ..untimed() };
    let run = |options: &Options| {
        bench.run(planned_bench(&bench, &model, options).unwrap(), &mut |_, _| Continue(())).unwrap()
    };
    use_rates(DESKTOP);
    let whole = planned_bench(&bench, &model, &cpu()).unwrap().plan().clone();
    let ram = whole.bytes.ram - Bytes(held(&whole, Tier::Ram, &[Account::Experts]).0 / 2);
    let portable = Options { numerics: Numerics::Portable, ..lavapipe() };
    let on_gpu = |cpu_share| holding(&model, &Options { cpu_share, ..portable.clone() }, 20, Some(50));
    let expected = run(&cpu());
    assert_eq!(expected.read_ahead_rate, None);
    for options in [Options { ram: Some(ram), ..cpu() }, on_gpu(false), on_gpu(true)] {
        let found = run(&options);
        assert_eq!(found.logits_digest, expected.logits_digest);
        assert!(found.read_ahead_rate.unwrap() > 0.3, "{:?}", found.read_ahead_rate);
    }
}

#[test]
fn packed_weights_in_every_tier() {
    let (dense, sparse) = (open(&tiny("qwen3")), open(&tiny("qwen3moe")));
    let portable = Options { numerics: Numerics::Portable, ..lavapipe() };
    for (model, options) in [(&dense, &lavapipe()), (&sparse, &portable)] {
        let mut setup = setup(model, &holding(model, options, 25, None), 1);
        setup.estimate().unwrap();
        assert!(setup.packing_saves() > Bytes(setup.plan().outside_vram.0 / 4));
    }
    // Under `exact`, float matrix units keep 16-bit matrices to themselves.
    check(&dense, &lavapipe(), &[(25, None, Some(DESKTOP), [true, false, false])]);
    use_rates(Rates { op_seconds: 0.0, ..DESKTOP });
    let mut slowed = setup(&dense, &holding(&dense, &lavapipe(), 25, None), 1);
    slowed.estimate().unwrap();
    assert!(matches!(slowed.take_notices()[..], [Notice::FasterNumerics { times: 2.0.. }]));
    check(&dense, &portable, &[(25, None, Some(SERVER), [true, true, false])]);
    check(&sparse, &lavapipe(), &[(25, None, None, [true, false, false])]);
    check(&sparse, &portable, &[(25, None, Some(DESKTOP), [true, true, false])]);
}

/// The hundredths for [`holding`], those of the weights in RAM that may be pinned, and the rates if the CPU may help.
type PinningCase = (u64, Option<u64>, u64, Option<Rates>);

fn check_pinning(model: &Model, base: &Options, cases: &[PinningCase]) {
    use_rates(SERVER);
    let resident = report(model, &Options { vram: Some(Bytes::mib(1024)), ..base.clone() }, 1);
    for (index, &(vram, ram, pinned, shared)) in cases.iter().enumerate() {
        use_rates(shared.unwrap_or(SERVER));
        let options = holding(model, &Options { cpu_share: shared.is_some(), ..base.clone() }, vram, ram);
        let tuned = |options: &Options| {
            let mut setup = setup(model, options, 1);
            setup.estimate().unwrap();
            setup.plan().clone()
        };
        let unlimited = tuned(&options);
        let weights = held(&unlimited, Tier::Ram, &[Account::Weights, Account::Experts]);
        let max_pinned = unlimited.pinned - Bytes(weights.0 * (100 - pinned) / 100);
        let options = Options { max_pinned: Some(max_pinned), ..options };
        let plan = tuned(&options);
        assert!(plan.pageable > Bytes::ZERO && plan.pinned <= max_pinned, "case {index}");
        assert_eq!(plan.on_disk > Bytes::ZERO, ram.is_some(), "case {index}");

        // The system holds the engine to its word.
        let stingy =
            Stingy { vram: None, ram: Some(max_pinned), ram_memory: MemoryId::Pinned, given: Mutex::default() };
        use_rig(Rig { rates: Some(shared.unwrap_or(SERVER)), tamper: Some(Arc::new(stingy)), ..usual_rig() });
        let found = report(model, &options, [1, 6, 3][index % 3]);
        assert_eq!(found.logits_digest, resident.logits_digest, "case {index}");
        assert!(found.notices.iter().all(|notice| !matches!(notice, Notice::PinningRefused)), "case {index}");
    }
}

#[test]
fn dense_rows_in_pageable_ram() {
    let files = Conversions::of(&tiny("deep"));
    let cases = [
        (45, None, 50, Some(SERVER)),
        (45, None, 20, Some(DESKTOP)),
        (45, None, 50, None),
        (20, Some(70), 50, Some(DESKTOP)),
    ];
    check_pinning(&open(&files.by_us(BlockType::Q8_0)), &lavapipe(), &cases);
    // These are packed, and float matrix units keep them from the CPU.
    check_pinning(&open(&tiny("qwen3")), &lavapipe(), &[(25, None, 50, Some(DESKTOP))]);
}

#[test]
fn experts_in_pageable_ram() {
    let files = Conversions::of(&tiny("deepmoe"));
    let cases = [
        (25, None, 50, Some(SERVER)),
        (25, None, 50, Some(DESKTOP)),
        (25, None, 30, None),
        (25, None, 30, Some(DESKTOP)),
        (20, Some(60), 60, Some(DESKTOP)),
        (20, Some(60), 60, None),
    ];
    check_pinning(&open(&files.by_us(BlockType::Q4_0)), &lavapipe(), &cases);
}

#[test]
fn too_little_pinned_ram_is_refused_with_what_would_do() {
    let model = open(&tiny("qwen3moe"));
    let options = Options { max_pinned: Some(Bytes(1000)), ..lavapipe() };
    let error = planned(&model, &options).err().unwrap().to_string();
    assert!(error.contains("of pinned RAM, and the driver or --max-pinned allows 1000 B"), "{error}");
}

#[test]
fn weights_are_packed_only_where_that_helps() {
    let saves = |model: &Model, options: Options| {
        let mut setup = setup(model, &options, 1);
        setup.estimate().unwrap();
        setup.packing_saves() > Bytes::ZERO
    };
    let (model, files) = (open(&tiny("qwen3")), Conversions::of(&tiny("qwen3")));
    let tight = holding(&model, &lavapipe(), 25, None);
    assert!(saves(&model, tight.clone()) && !saves(&model, Options { packing: false, ..tight.clone() }));
    assert!(!saves(&model, Options { vram: Some(Bytes::mib(1024)), ..lavapipe() }) && !saves(&model, cpu()));

    // With all ten bits of their mantissas in use, these F16 weights do not shrink.
    let path = files.by_us(BlockType::F16);
    let mut bytes = fs::read(&path).unwrap();
    let length = bytes.len();
    bytes[length / 100 * 2..].iter_mut().step_by(2).for_each(|low| *low |= 1);
    fs::write(&path, bytes).unwrap();
    assert!(!saves(&open(&path), tight));
}

/// The least RAM that the CPU runs a model in, which leaves weights on disk.
fn least_ram(model: &Model) -> Options {
    let options = Options { ram: Some(planned(model, &cpu()).unwrap().plan().minimum_bytes.ram), ..cpu() };
    assert!(planned(model, &options).unwrap().plan().on_disk > Bytes::ZERO);
    options
}

#[test]
fn a_file_that_changes_is_named_and_gives_no_output() {
    for name in ["qwen3", "qwen3moe"] {
        let (files, prompt) = (Conversions::of(&tiny(name)), tiny_prompt(name));
        let path = files.by_us(BlockType::Q8_0);
        let model = open(&path);
        let mut engine = load(&model, &least_ram(&model));
        let expected = answer(&mut load(&model, &cpu()), greedy(&prompt, 4)).logits_digest;
        assert_eq!(answer(&mut engine, greedy(&prompt, 4)).logits_digest, expected);

        let file = File::options().write(true).open(&path).unwrap();
        let (before, sequence) = (file.metadata().unwrap().modified().unwrap(), engine.sequence().unwrap());
        engine.submit(sequence, greedy(&prompt, 4)).unwrap();
        engine.step().unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let error = engine.step().unwrap_err().to_string();
        assert!(error.contains("ours-Q8_0.gguf: the file changed"), "{error}");

        // A failed step leaves nothing behind.
        file.set_modified(before).unwrap();
        while engine.is_running(sequence) {
            engine.step().unwrap();
        }
        assert_eq!(engine.finish(sequence).unwrap().logits_digest, expected);
    }
}

/// A system that gives only so much VRAM, and so much of one kind of RAM.
struct Stingy {
    vram: Option<Bytes>,
    ram: Option<Bytes>,
    ram_memory: MemoryId,
    given: Mutex<HashMap<SlabId, (MemoryId, Bytes)>>,
}

impl Tamper for Stingy {
    fn before_allocation(&self, slab: SlabId, memory: MemoryId, bytes: usize) -> Result<(), BackendError> {
        let mut given = self.given.lock().unwrap();
        let held: Bytes = given.values().filter(|(own, _)| *own == memory).map(|&(_, bytes)| bytes).sum();
        let most = if memory.tier() == Tier::Vram { self.vram } else { self.ram.filter(|_| memory == self.ram_memory) };
        if most.is_some_and(|most| held + Bytes::of(bytes) > most) {
            return Err(BackendError::OutOfMemory { memory, bytes });
        }
        given.insert(slab, (memory, Bytes::of(bytes)));
        Ok(())
    }

    fn after_release(&self, slab: SlabId) {
        self.given.lock().unwrap().remove(&slab);
    }
}

fn refuse_beyond(vram: Option<Bytes>, ram: Option<Bytes>, ram_memory: MemoryId) {
    use_rig(Rig { tamper: Some(Arc::new(Stingy { vram, ram, ram_memory, given: Mutex::default() })), ..usual_rig() });
}

#[test]
fn what_is_refused_goes_one_tier_down_with_one_notice() {
    let files = Conversions::of(&tiny("qwen3moe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let base =
        Options { vram: Some(Bytes::mib(1024)), max_allocation: Some(Bytes::mib(2)), cpu_share: false, ..lavapipe() };
    let expected = report(&model, &base, 1);
    let most = Some(Bytes(expected.peak_bytes.vram.0 / 2));
    let cases = [
        ([most, None], vec![Notice::VramRefused]),
        ([most, Some(Bytes(expected.peak_bytes.vram.0 * 6 / 10))], vec![Notice::VramRefused, Notice::PinningRefused]),
    ];
    for ([vram, ram], notices) in cases {
        refuse_beyond(vram, ram, MemoryId::Pinned);
        let found = report(&model, &base, 1);
        assert_eq!((&found.logits_digest, found.notices), (&expected.logits_digest, notices));
        assert!(Some(found.peak_bytes.vram) <= most);
    }
    refuse_beyond(Some(Bytes::ZERO), None, MemoryId::Pinned);
    let error = bench(1).run(setup(&model, &base, 1), &mut |_, _| Continue(())).unwrap_err();
    assert!(error.to_string().contains("the system refused"), "{error}");
}

#[test]
fn a_running_answer_gives_up_the_vram_that_the_system_takes_and_gets_it_back() {
    let files = Conversions::of(&tiny("deepmoe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let options = Options { vram: Some(Bytes::mib(1024)), context: Some(200), ubatch: Some(64), ..lavapipe() };
    let all = planned(&model, &options).unwrap().plan().bytes.vram;
    let options = Options { vram: Some(all), ..options };
    let request = greedy(&seeded(1, 30), 16);
    let expected = answer(&mut load(&model, &options), request.clone()).logits_digest;

    let allowed = Arc::new(Mutex::new(all));
    let by_system = allowed.clone();
    use_rig(Rig { vram_allowed: Some(Arc::new(move || *by_system.lock().unwrap())), ..usual_rig() });
    let mut engine = load(&model, &options);

    let id = engine.sequence().unwrap();
    engine.submit(id, request).unwrap();
    let mut steps_with = |vram: Bytes| {
        *allowed.lock().unwrap() = vram;
        (0..2).for_each(|_| drop(engine.step().unwrap()));
        (engine.statistics().cards[0].allocated, engine.take_notices())
    };
    assert!(matches!(&steps_with(all).1[..], []));
    let half = Bytes(all.0 / 2);
    let (held, notices) = steps_with(half);
    assert!(held <= half && matches!(notices[..], [Notice::VramChanged { .. }]), "{held} {notices:?}");
    assert_eq!(steps_with(Bytes(1000)).1, [Notice::VramOverdrawn { allowed: Bytes(1000) }]);
    assert!(steps_with(all).0 > half);
    // A shallow dip ends too.
    for vram in [Bytes(all.0 / 100 * 96), all] {
        assert!(matches!(steps_with(vram).1[..], [Notice::VramChanged { .. }]));
    }
    assert_eq!(run_all(&mut engine, &[id])[0].logits_digest, expected);
    assert_eq!(engine.plan().outside_vram, Bytes::ZERO);
}

#[test]
fn a_refusal_shortens_a_default_context_and_never_one_that_was_asked_for() {
    let (model, prompt) = (open(&real(SMOLLM2)), [504, 3575, 282]);
    let expected = answer(&mut load(&model, &cpu()), greedy(&prompt, 2)).logits_digest;
    let options = Options { max_allocation: Some(Bytes::mib(32)), ..cpu() };
    let load_with = |options: &Options| {
        refuse_beyond(None, Some(Bytes::mib(100)), MemoryId::Pageable);
        planned(&model, options).unwrap().load(&mut |_, _| Continue(()))
    };
    let mut engine = load_with(&options).unwrap();
    let notices = engine.take_notices();
    assert!(notices.len() == 2 && notices.contains(&Notice::RamRefused), "{notices:?}");
    assert!(notices.contains(&Notice::ContextShortened { context: engine.plan().context, own: 8192 }));
    assert_eq!(answer(&mut engine, greedy(&prompt, 2)).logits_digest, expected);
    let error = load_with(&Options { context: Some(8192), ..options }).err().unwrap();
    assert!(error.to_string().contains("the system refused"), "{error}");
}

#[test]
fn a_plan_keeps_its_minimum_when_it_is_tuned() {
    let mut setup = planned(&open(&real(SMOLLM2)), &cpu()).unwrap();
    let (context, minimum) = (setup.plan().context, setup.plan().minimum_bytes);
    setup.estimate().unwrap();
    assert_eq!((setup.plan().context, setup.plan().minimum_bytes), (context, minimum));
}

#[test]
fn the_machine_is_measured_once() {
    let (model, folder) = (open(&tiny("qwen3")), tempfile::tempdir().unwrap());
    use_rig(Rig::default());
    let options = Options { cache_dir: Some(folder.path().join("new")), ..cpu() };
    let rates = |options: &Options| {
        let mut setup = planned(&model, options).unwrap();
        (setup.estimate().unwrap().rates.cpu.unwrap() as u64, setup.take_notices())
    };
    let first = rates(&options);
    assert!(first.0 > 0 && first.1.is_empty());
    assert_eq!(rates(&options), first);
    assert_ne!(rates(&Options { threads: Some(1), ..options.clone() }), first);

    fs::write(folder.path().join("file"), "").unwrap();
    let blocked = Options { cache_dir: Some(folder.path().join("file")), ..options };
    assert!(matches!(rates(&blocked).1[..], [Notice::ProfileNotKept { .. }]));
}
