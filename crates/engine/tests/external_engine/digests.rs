//! What must not change a bit of the logits.

use std::ops::ControlFlow::Continue;

use outcore::{
    Account, Bench, BlockType, Bytes, Engine, Features, Isa, Model, Numerics, Options, Rates, Request, Sampling, Tier,
};

use crate::fixtures::*;

/// Sampled, so that the sampler's bits count too.
fn request(prompt: &[u32]) -> Request {
    Request { sampling: Sampling { seed: 7, ..Sampling::default() }, ..greedy(prompt, 5) }
}

fn digest(model: &Model, options: &Options, prompt: &[u32]) -> String {
    answer(&mut load(model, options), request(prompt)).logits_digest
}

/// Lavapipe with VRAM for about half of the weights.
fn half_resident(model: &Model, options: Options) -> Options {
    const WEIGHTS: [Account; 2] = [Account::Weights, Account::Experts];
    let plan = |vram| planned(model, &Options { vram: Some(vram), ..options.clone() }).unwrap().plan().clone();
    let roomy = plan(Bytes::mib(1024));
    let vram = roomy.minimum_bytes.vram + Bytes(held(&roomy, Tier::Vram, &WEIGHTS).0 / 2);
    assert!([Tier::Vram, Tier::Ram].iter().all(|&tier| held(&plan(vram), tier, &WEIGHTS) > Bytes::mib(0)));
    Options { vram: Some(vram), ..options }
}

/// The digests of prompts that share their steps.
fn together(engine: &mut Engine, prompts: &[&[u32]]) -> Vec<String> {
    let mut sequences = Vec::new();
    for prompt in prompts {
        let sequence = engine.sequence().unwrap();
        engine.submit(sequence, request(prompt)).unwrap();
        sequences.push(sequence);
        engine.step().unwrap();
    }
    let mut most = 0;
    while sequences.iter().any(|&sequence| engine.is_running(sequence)) {
        let mut moved: Vec<_> = engine.step().unwrap().into_iter().map(|(sequence, _)| sequence).collect();
        moved.dedup();
        most = most.max(moved.len());
    }
    assert!(most >= 3, "the sequences shared no step");
    sequences.into_iter().map(|sequence| engine.finish(sequence).unwrap().logits_digest).collect()
}

#[test]
fn portable_gives_one_digest_on_every_device() {
    let [dense, sparse] = ["llama", "qwen3moe"].map(|name| Conversions::of(&tiny(name)));
    let files = [tiny("qwen3"), tiny("granitemoe"), dense.by_us(BlockType::Q4_0), sparse.by_llama_cpp("Q4_K_M")];
    let prompt = tiny_prompt("qwen3");
    for path in files {
        let model = open(&path);
        let on = |options| digest(&model, &Options { numerics: Numerics::Portable, ..options }, &prompt);
        let expected = on(Options { isa: Some(Isa::Scalar), ..cpu() });
        assert!(Isa::available().contains(&Isa::Avx2));
        for isa in Isa::available() {
            assert_eq!(on(Options { isa: Some(isa), ..cpu() }), expected, "{path:?} with {isa}");
        }
        for gpu_features in [Features::ALL, Features::NONE] {
            assert_eq!(on(Options { gpu_features, ..lavapipe() }), expected, "{path:?} with {gpu_features}");
        }
        let other = [&[prompt[0] + 1], &prompt[1..]].concat();
        assert_ne!(digest(&model, &cpu(), &other), expected, "the first token must show in the digest");
    }
}

/// Tries chunk sizes, small allocations, `more`, a reused history, and a ragged batch.
fn exact_gives_one_digest(device: &Options, more: impl Fn(&Model) -> Vec<Options>) {
    let (sparse, prompt) = (Conversions::of(&tiny("qwen3moe")), tiny_prompt("qwen3"));
    let dense = Conversions::of(&tiny("qwen3"));
    for path in [dense.by_us(BlockType::F16), sparse.by_us(BlockType::Q4_0)] {
        let model = open(&path);
        let prompts = [&prompt[..], &prompt[20..23], &prompt[50..110], &prompt[9..10]];
        let cold = || load(&model, &Options { parallel: 4, ubatch: Some(40), ..device.clone() });
        let mut engine = cold();
        let alone = prompts.map(|prompt| answer(&mut engine, request(prompt)).logits_digest);

        let mut engine = cold();
        let sequence = engine.sequence().unwrap();
        engine.generate(sequence, request(&[&prompt[..37], &prompt[..9]].concat()), &mut |_| Continue(())).unwrap();
        let cached = engine.generate(sequence, request(&prompt), &mut |_| Continue(())).unwrap();
        assert_eq!((cached.cached_tokens, &cached.logits_digest), (37, &alone[0]));
        assert_eq!(together(&mut cold(), &prompts), alone, "{path:?}");

        let chunked = [1, 7, 512].map(|ubatch| Options { ubatch: Some(ubatch), ..device.clone() });
        let split = Options { max_allocation: Some(Bytes::mib(1)), ..device.clone() };
        for options in chunked.into_iter().chain([split]).chain(more(&model)) {
            assert_eq!(digest(&model, &options, &prompt), alone[0], "{path:?} with {options:?}");
        }
    }
}

#[test]
fn exact_gives_one_digest_on_the_cpu() {
    exact_gives_one_digest(&cpu(), |model| {
        let ram = Some(planned(model, &cpu()).unwrap().plan().minimum_bytes.ram);
        [1, 3, 8]
            .map(|threads| Options { threads: Some(threads), ..cpu() })
            .into_iter()
            .chain([Options { ram, ..cpu() }])
            .collect()
    });
}

#[test]
fn exact_gives_one_digest_on_lavapipe() {
    let gpu = || Options { gpu_features: Features::ALL, ..lavapipe() };
    exact_gives_one_digest(&gpu(), |model| {
        let resident = Options { vram: Some(Bytes::mib(1024)), threads: Some(1), ..gpu() };
        let least = planned(model, &resident).unwrap().plan().minimum_bytes.vram;
        vec![resident, half_resident(model, gpu()), Options { vram: Some(least), ..gpu() }]
    });
}

#[test]
fn a_real_model_beyond_vram_in_allocations_of_16_mib_gives_the_cpus_bits() {
    let files = Conversions::of(&real(SMOLLM2));
    let model = open(&files.by_us(BlockType::Q8_0));
    let prompt = model.tokenizer().unwrap().encode_prompt("The capital of France is").unwrap();
    let limited = Options { numerics: Numerics::Portable, max_allocation: Some(Bytes::mib(16)), ..lavapipe() };
    let [expected, found] = [cpu(), half_resident(&model, limited)].map(|options| {
        let mut engine = load(&model, &options);
        let answer = answer(&mut engine, greedy(&prompt, 3));
        assert!(engine.peak_bytes().vram <= options.vram.unwrap_or_default());
        answer
    });
    assert!(found.text.starts_with(" Paris"), "{}", found.text);
    assert_eq!(found.logits_digest, expected.logits_digest);
}

fn bench_digest(model: &Model, bench: &Bench, options: &Options) -> String {
    let report = bench.run(planned_bench(bench, model, options).unwrap(), &mut |_, _| Continue(())).unwrap();
    assert!(report.limit_tok_s.is_finite() && report.decode_tok_s.is_some() && report.notices.is_empty(), "{report:?}");
    assert_eq!([&report.prefill_kernels, &report.decode_kernels].map(Vec::is_empty), [!bench.profile; 2]);
    report.logits_digest
}

#[test]
fn bench_reads_the_logits_that_generation_does() {
    let (model, prompt) = (open(&tiny("granitemoe")), tiny_prompt("granitemoe"));
    let expected = answer(&mut load(&model, &cpu()), greedy(&prompt, 7));
    let tokens = Some([prompt, expected.tokens].concat());
    let bench = Bench { pp: 150, warm: 2, tg: 4, tokens, ..Bench::default() };
    assert_eq!(bench_digest(&model, &bench, &cpu()), expected.logits_digest);
    let by_threes = Bench { warm: 1, tg: 1, step_tokens: 3, profile: true, ..bench };
    for ubatch in [None, Some(2)] {
        assert_eq!(bench_digest(&model, &by_threes, &Options { ubatch, ..cpu() }), expected.logits_digest);
    }
}

#[test]
fn bench_at_depth_gives_one_digest_however_it_is_placed_and_packed() {
    let model = open(&tiny("llama"));
    let bench = Bench { depth: 300, pp: 20, warm: 1, tg: 2, step_tokens: 2, ..Bench::default() };
    let with = |bench: &Bench, options| bench_digest(&model, bench, &Options { parallel: 3, ..options });
    let expected = with(&bench, cpu());
    assert_eq!(with(&bench, Options { ubatch: Some(5), ..cpu() }), expected);
    let gpu = Options { numerics: Numerics::Portable, vram: Some(Bytes::mib(2)), ..lavapipe() };
    assert_eq!(with(&Bench { profile: true, ..bench.clone() }, gpu), expected);
    for other in [Bench { depth: 301, ..bench.clone() }, Bench { shared: true, ..bench }] {
        assert_ne!(with(&other, cpu()), expected);
    }
}

/// Each family on the CPU: in chunks, under the least RAM, from the cache, and in a ragged batch.
#[test]
fn each_family_has_one_digest_on_the_cpu() {
    for name in FAMILIES {
        let (model, prompt) = (open(&tiny(name)), tiny_prompt(name));
        let prompts = [&prompt[..], &prompt[20..23], &prompt[50..110], &prompt[9..10]];
        let alone = prompts.map(|prompt| digest(&model, &cpu(), prompt));
        let mut engine = load(&model, &Options { parallel: 4, ubatch: Some(40), ..cpu() });
        assert_eq!(together(&mut engine, &prompts), alone, "{name}");
        let mut engine = load(&model, &cpu());
        let [cold, cached] =
            [(); 2].map(|()| answer(&mut engine, request(&prompt))).map(|it| (it.cached_tokens, it.logits_digest));
        assert!(cold == (0, alone[0].clone()) && cached.0 > 130 && cached.1 == alone[0], "{name}: {cached:?}");

        let ram = Some(planned(&model, &cpu()).unwrap().plan().minimum_bytes.ram);
        let chunked = [1, 7].map(|ubatch| Options { ubatch: Some(ubatch), ..cpu() });
        for options in chunked.into_iter().chain([Options { ram, ..cpu() }]) {
            assert_eq!(digest(&model, &options, &prompt), alone[0], "{name} with {options:?}");
        }
    }
}

/// With part of the weights outside VRAM, and the CPU's share of them; and with the state outside too.
#[test]
fn each_family_has_the_cpus_digest_on_lavapipe() {
    for name in ["gemma4", "gemma4moe", "gpt-oss", "qwen35moe", "laguna", "deepseek3", "nemotron-h-moe"] {
        let files = Conversions::of(&tiny(name));
        let (model, prompt) = (open(&files.by_us(BlockType::Q8_0)), &tiny_prompt(name)[..100]);
        let (expected, gpu) = (digest(&model, &cpu(), prompt), Options { numerics: Numerics::Portable, ..lavapipe() });
        let least =
            planned(&model, &Options { vram: Some(Bytes::mib(64)), ..gpu.clone() }).unwrap().plan().minimum_bytes.vram;
        let cpu_first = Rates { link: Some(1e9), together: Some([1e9, 50e9]), ..SERVER };
        for (options, rates) in
            [(half_resident(&model, gpu.clone()), SERVER), (Options { vram: Some(least), ..gpu }, cpu_first)]
        {
            use_rates(rates);
            assert_eq!(digest(&model, &options, prompt), expected, "{name} with {options:?}");
        }
    }
}

#[test]
fn states_have_one_exact_digest_on_lavapipe() {
    for name in ["gpt-oss", "qwen35"] {
        let (model, prompt) = (open(&tiny(name)), tiny_prompt(name));
        let prompts = [&prompt[..], &prompt[20..23], &prompt[50..110], &prompt[9..10]];
        let mut engine = load(&model, &lavapipe());
        let alone = prompts.map(|prompt| answer(&mut engine, request(prompt)).logits_digest);
        assert_eq!(answer(&mut engine, request(&prompt)).logits_digest, alone[0], "{name}");
        let options = half_resident(&model, Options { parallel: 4, ubatch: Some(40), ..lavapipe() });
        assert_eq!(together(&mut load(&model, &options), &prompts), alone, "{name}");
    }
}
