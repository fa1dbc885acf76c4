//! Every way that history reaches attention gives the bits that it gives from VRAM.

use std::ops::ControlFlow::Continue;

use outcore::{
    Account, Bench, BenchReport, BlockType, Bytes, Engine, KvType, Model, Notice, Numerics, Options, Rates, Setup, Tier,
};
use tempfile::TempDir;

use crate::fixtures::*;

/// Chunks that are too large to split, a small one that is split, and then decoding.
fn deep() -> Bench {
    Bench { depth: 2100, pp: 81, tg: 3, ..untimed() }
}

pub fn report(model: &Model, bench: &Bench, options: &Options) -> BenchReport {
    bench.run(planned_bench(bench, model, options).unwrap(), &mut |_, _| Continue(())).unwrap()
}

/// Whether a step read from the link, by the CPU, and from disk.
pub fn paths(report: &BenchReport) -> [bool; 3] {
    let traffic = report.bytes_per_token;
    [traffic.link, traffic.cpu, traffic.disk].map(|bytes| bytes > Bytes::ZERO)
}

/// VRAM for the weights and about a third of the context.
pub fn partly_resident(model: &Model, bench: &Bench, options: &Options) -> Options {
    let roomy = planned_bench(bench, model, &Options { vram: Some(Bytes::mib(1024)), ..options.clone() }).unwrap();
    let context = held(roomy.plan(), Tier::Vram, &[Account::Context]);
    let options = Options { vram: Some(roomy.plan().bytes.vram - Bytes(context.0 * 2 / 3)), ..options.clone() };
    let layout = planned_bench(bench, model, &options).unwrap().plan().layout.clone();
    assert!(layout.room.ram > 30 && layout.largest().limits.kv_offload.staging_pages > 0, "{:?}", layout.room);
    options
}

/// The least RAM that runs with this VRAM, which leaves history on disk.
pub fn spilling(
    setup: impl Fn(&Options) -> Result<Setup, outcore::Error>,
    options: &Options,
    folder: &TempDir,
) -> Options {
    let options = Options { cache_dir: Some(folder.path().into()), ram: Some(Bytes::mib(1)), ..options.clone() };
    let Err(outcore::Error::Plan(outcore::PlanError::Ram { needed, .. })) = setup(&options) else { panic!() };
    let options = Options { ram: Some(needed), ..options };
    assert!(setup(&options).unwrap().plan().bytes.disk > Bytes::ZERO);
    options
}

#[test]
fn history_in_vram_in_ram_and_on_disk() {
    let (files, folder) = (Conversions::of(&tiny("qwen3")), TempDir::new().unwrap());
    let (model, bench) = (open(&files.by_us(BlockType::Q8_0)), deep());
    let base = Options { parallel: 2, ubatch: Some(80), cpu_share: false, ..lavapipe() };
    let quantized = Options { cache_type_k: KvType::Q8_0, cache_type_v: KvType::Q4_0, ..base.clone() };
    let mut digests = Vec::new();
    for base in [base, quantized] {
        let resident = report(&model, &bench, &Options { vram: Some(Bytes::mib(1024)), ..base.clone() });
        let in_ram = partly_resident(&model, &bench, &base);
        let on_disk = spilling(|options| planned_bench(&bench, &model, options), &in_ram, &folder);
        let found = [report(&model, &bench, &in_ram), report(&model, &bench, &on_disk)];
        assert_eq!(
            [&resident, &found[0], &found[1]].map(paths),
            [[false; 3], [true, false, false], [true, false, true]]
        );
        assert_eq!(found.each_ref().map(|it| &it.logits_digest), [&resident.logits_digest; 2]);
        assert!(found[1].notices.iter().any(|notice| matches!(notice, Notice::ContextSpills(_))));
        digests.push(resident.logits_digest);
    }
    assert_ne!(digests[0], digests[1]);
    let entries = [folder.path().into(), folder.path().join("context-1")].map(|it| std::fs::read_dir(it).unwrap());
    let mut left: Vec<_> = entries.into_iter().flatten().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["CACHEDIR.TAG", "context-1"], "the spill file has no name, and its reservation has ended");
}

#[test]
fn a_long_chunk_goes_on_from_window_to_window() {
    let model = open(&tiny("llama"));
    let bench = Bench { depth: 6000, pp: 1030, tg: 0, profile: true, ..untimed() };
    let base = Options { ubatch: Some(1030), cpu_share: false, ..lavapipe() };
    let in_small_chunks = Options { vram: Some(Bytes::mib(1024)), ubatch: Some(515), ..base.clone() };
    let found = report(&model, &bench, &partly_resident(&model, &bench, &base));
    assert!(found.prefill_kernels.iter().any(|kernel| kernel.name == "attention in tiles" && kernel.calls > 4));
    assert_eq!(found.logits_digest, report(&model, &bench, &in_small_chunks).logits_digest);
}

#[test]
fn the_cpu_attends_beside_the_gpu_or_from_disk_with_the_portable_bits() {
    let (files, folder) = (Conversions::of(&tiny("qwen3")), TempDir::new().unwrap());
    let model = open(&files.by_us(BlockType::Q8_0));
    for (kind, step_tokens) in [(KvType::F16, 1), (KvType::Q8_0, 2)] {
        use_rates(SERVER);
        let bench = Bench { step_tokens, profile: true, ..deep() };
        let base = Options { parallel: 2, ubatch: Some(80), numerics: Numerics::Portable, cache_type_k: kind, ..cpu() };
        let expected = report(&model, &bench, &base).logits_digest;
        let on_disk =
            report(&model, &bench, &spilling(|options| planned_bench(&bench, &model, options), &base, &folder));
        assert_eq!((paths(&on_disk)[2], &on_disk.logits_digest), (true, &expected));

        // A slow link leaves the CPU a share however slowly it runs.
        use_rates(Rates { link: Some(1e6), together: Some([1e6, 2e6]), ..SERVER });
        let shared = partly_resident(&model, &bench, &Options { device: lavapipe().device, ..base });
        let found = report(&model, &bench, &shared);
        assert_eq!((paths(&found)[1], &found.logits_digest), (true, &expected));
        let calls = |name: &str| found.decode_kernels.iter().find(|it| it.name == name).map_or(0, |it| it.calls);
        assert!(calls("import") >= 6, "each layer of each step has the CPU's results: {:?}", found.decode_kernels);

        // With most of those pages pageable, the CPU reads its share in place, and the host stages the rest.
        let plan = planned_bench(&bench, &model, &shared).unwrap().plan().clone();
        let max_pinned = Some(plan.pinned - Bytes(held(&plan, Tier::Ram, &[Account::Context]).0 * 2 / 3));
        let pageable = Options { max_pinned, ..shared };
        let plan = planned_bench(&bench, &model, &pageable).unwrap().plan().clone();
        assert!(plan.layout.room.pageable > plan.layout.room.ram && plan.bytes.disk == Bytes::ZERO);
        let found = report(&model, &bench, &pageable);
        assert_eq!((paths(&found), &found.logits_digest), ([true, true, false], &expected));
    }
}

#[test]
fn a_latent_is_stored_once_and_read_from_every_tier() {
    let (model, folder) = (open(&tiny("deepseek3")), TempDir::new().unwrap());
    let bench = Bench { depth: 4200, pp: 9, tg: 2, ..untimed() };
    let base = Options { parallel: 2, ubatch: Some(16), cpu_share: false, ..lavapipe() };
    let graph = outcore_models::build(&outcore_formats::ModelFile::open(&tiny("deepseek3")).unwrap()).unwrap();
    // Three layers, and 16 positions of 96 and 32 values.
    assert_eq!(graph.page_bytes, 3 * 16 * (96 + 32) * 2);

    let resident = report(&model, &bench, &Options { vram: Some(Bytes::mib(1024)), ..base.clone() });
    let in_ram = partly_resident(&model, &bench, &base);
    let on_disk = report(&model, &bench, &spilling(|it| planned_bench(&bench, &model, it), &in_ram, &folder));
    assert_eq!((paths(&on_disk), &on_disk.logits_digest), ([true, false, true], &resident.logits_digest));

    let portable = Options { numerics: Numerics::Portable, cpu_share: true, cache_type_k: KvType::Q8_0, ..base };
    let expected = report(&model, &bench, &Options { device: cpu().device, ..portable.clone() }).logits_digest;
    use_rates(Rates { link: Some(1e6), together: Some([1e6, 2e6]), ..SERVER });
    let shared = report(&model, &bench, &partly_resident(&model, &bench, &portable));
    assert_eq!((paths(&shared)[1], shared.logits_digest), (true, expected));
}

#[test]
fn a_shared_prefix_is_read_together_and_folded_in_rounds() {
    let model = open(&tiny("llama"));
    let bench = Bench { depth: 13_000, pp: 21, tg: 2, shared: true, profile: true, ..untimed() };
    let apart = Bench { shared_reads: false, ..bench.clone() };
    let base = Options { parallel: 24, ubatch: Some(24), numerics: Numerics::Portable, cpu_share: false, ..cpu() };
    let expected = report(&model, &apart, &base).logits_digest;
    assert_eq!(report(&model, &bench, &base).logits_digest, expected);
    let gpu = Options { device: lavapipe().device, ..base };
    assert_eq!(report(&model, &bench, &partly_resident(&model, &bench, &gpu)).logits_digest, expected);

    let exact = Options { numerics: Numerics::Exact, ..gpu };
    let found = report(&model, &bench, &exact);
    assert!(found.decode_kernels.iter().any(|kernel| kernel.name == "fold round"));
    assert_eq!(found.logits_digest, report(&model, &apart, &exact).logits_digest);
}

#[test]
fn conversations_take_turns_on_disk() {
    let (model, folder) = (open(&tiny("qwen3")), TempDir::new().unwrap());
    let base = Options { parallel: 2, ubatch: Some(32), context: Some(2000), ..cpu() };
    let options = spilling(|options| planned(&model, options), &base, &folder);
    let [expected, found] = [base, options].map(|options| {
        let mut engine = planned(&model, &options).unwrap().load(&mut |_, _| Continue(())).unwrap();
        let mut chats = [1, 2].map(|seed| (engine.sequence().unwrap(), seeded(seed, 10)));
        let mut digests = Vec::new();
        for turn in 0..8 {
            let (sequence, chat) = &mut chats[turn % 2];
            chat.truncate(chat.len() - 7);
            chat.extend(seeded(turn as u64, 300));
            let answer = engine.generate(*sequence, greedy(chat, 3), &mut |_| Continue(())).unwrap();
            assert!(turn < 2 || answer.cached_tokens == chat.len() - 300);
            digests.push(answer.logits_digest);
        }
        digests
    });
    assert_eq!(found, expected);
}

#[test]
fn the_cache_gives_way_only_to_history_that_has_spilled() {
    let (model, folder) = (open(&tiny("qwen3")), TempDir::new().unwrap());
    let base = Options { ubatch: Some(32), context: Some(2000), ..cpu() };
    let options = spilling(|options| planned(&model, options), &base, &folder);
    let disk = planned(&model, &options).unwrap().plan().bytes.disk;
    let run = |options: &Options, seed, length| {
        let mut engine = planned(&model, options).unwrap().load(&mut |_, _| Continue(())).unwrap();
        let answer = answer(&mut engine, greedy(&seeded(seed, length), 1));
        assert!(engine.peak_bytes().disk <= disk);
        (answer.cached_tokens, engine.take_notices())
    };
    let options = Options { disk: Some(disk), ..options };
    assert_eq!([run(&options, 0, 65).0, run(&options, 0, 65).0], [0, 64]);
    run(&options, 1, 2000);
    assert_eq!(run(&options, 0, 65).0, 0);

    // With room for it elsewhere, a folder that takes no spill file costs only speed.
    std::fs::write(folder.path().join("file"), "").unwrap();
    let [base, options] = [base, options].map(|options| Options { context: Some(12_000), ..options });
    let ram = Some(planned(&model, &base).unwrap().plan().bytes.ram - Bytes::mib(1));
    assert!(planned(&model, &Options { ram, ..options.clone() }).unwrap().plan().bytes.disk > Bytes::ZERO);
    let blocked = Options { cache_dir: Some(folder.path().join("file")), ram, ..options };
    assert!(run(&blocked, 0, 65).1.iter().any(|notice| matches!(notice, Notice::ContextNotKept { .. })));
}

#[test]
fn a_large_context_sends_weights_to_disk_only_once_it_is_used() {
    const LONG: usize = 14_000;
    let (model, base) = (open(&tiny("llama")), Options { context: Some(28_000), ubatch: Some(128), ..cpu() });
    let ram = planned(&model, &base).unwrap().plan().minimum_bytes.ram;
    let (mut roomy, mut tight) = (load(&model, &base), load(&model, &Options { ram: Some(ram), ..base.clone() }));
    let (id, mut state) = (roomy.sequence().unwrap(), Vec::new());
    let expected = roomy.generate(id, greedy(&seeded(0, LONG), 2), &mut |_| Continue(())).unwrap().logits_digest;
    roomy.save(id, &mut state).unwrap();

    assert_eq!(tight.plan().on_disk, Bytes::ZERO);
    assert_eq!(answer(&mut tight, greedy(&seeded(0, LONG), 2)).logits_digest, expected);
    assert!(tight.plan().on_disk > Bytes::ZERO && matches!(tight.take_notices()[..], [Notice::OnDisk(_)]));

    // Reads are taken to be so slow that going back pays at once.
    use_rates(Rates { disk: Some(1.0), ..SERVER });
    let mut setup = planned(&model, &Options { ram: Some(ram), ..base }).unwrap();
    // The first plan needs no rates, so only an estimate makes it take them up.
    setup.estimate().unwrap();
    let mut tight = setup.load(&mut |_, _| Continue(())).unwrap();
    let outcore::Restored::Sequence(restored) = tight.restore(&mut &state[..]).unwrap() else { panic!() };
    assert!(tight.plan().on_disk > Bytes::ZERO);
    tight.release(restored);
    assert_eq!(answer(&mut tight, greedy(&seeded(0, LONG), 2)).logits_digest, expected);
    answer(&mut tight, greedy(&seeded(1, 10), 20));
    assert_eq!(tight.plan().on_disk, Bytes::ZERO);
}

/// Lets a context grow until it has taken VRAM from weights, and shrink until it has given that back.
fn trade_vram(model: &Model, weights: Account) {
    const LONG: usize = 9000;
    // Steps are taken to be so slow that a new layout pays at once.
    use_rates(Rates { vram: Some(1e6), link: Some(1e3), cpu: Some(1e4), together: None, ..SERVER });
    let base = Options { context: Some(LONG + 100), numerics: Numerics::Portable, ..cpu() };
    let mut on_cpu = load(model, &base);
    let state = saved_prompt(&mut on_cpu, &seeded(1, LONG));

    let gpu = Options { device: lavapipe().device, ubatch: Some(80), vram: Some(Bytes::mib(1024)), ..base };
    let roomy = planned(model, &gpu).unwrap().plan().clone();
    let vram = roomy.bytes.vram - held(&roomy, Tier::Vram, &[Account::Context]) + Bytes::mib(2);
    let mut engine = load(model, &Options { vram: Some(vram), ..gpu });
    let in_vram = |engine: &Engine| [weights, Account::Context].map(|it| held(engine.plan(), Tier::Vram, &[it]));
    let before = in_vram(&engine);
    let outcore::Restored::Sequence(restored) = engine.restore(&mut &state[..]).unwrap() else { panic!() };
    engine.release(restored);

    let long = answer(&mut engine, greedy(&seeded(1, LONG), 24));
    let grown = in_vram(&engine);
    assert!(
        long.cached_tokens > LONG - 17 && grown[0] < before[0] && grown[1] > before[1],
        "{before:?}, then {grown:?}"
    );
    assert_eq!(long.logits_digest, answer(&mut on_cpu, greedy(&seeded(1, LONG), 24)).logits_digest);
    let short = answer(&mut engine, greedy(&seeded(2, 100), 24));
    assert_eq!(in_vram(&engine), before);
    assert_eq!(short.logits_digest, answer(&mut on_cpu, greedy(&seeded(2, 100), 24)).logits_digest);
    assert!(engine.peak_bytes().vram <= vram);
}

#[test]
fn a_growing_context_takes_vram_from_dense_rows_and_gives_it_back() {
    trade_vram(&open(&Conversions::of(&tiny("deep")).by_us(BlockType::Q8_0)), Account::Weights);
}

#[test]
fn a_growing_context_takes_vram_from_experts_and_gives_it_back() {
    trade_vram(&open(&Conversions::of(&tiny("deepmoe")).by_us(BlockType::Q8_0)), Account::Experts);
}
