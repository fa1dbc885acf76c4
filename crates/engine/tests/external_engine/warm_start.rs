//! What spares the first requests their stalls.

use std::fs;

use outcore::{Account, BlockType, Bytes, Draft, Features, Model, Options, Request, Rig, Tier};
use outcore_ops::Random;
use tempfile::TempDir;

use crate::fixtures::*;

/// VRAM for about a third of the experts.
fn with_few_experts(model: &Model, options: Options) -> Options {
    let roomy = planned(model, &Options { vram: Some(Bytes::mib(1024)), ..options.clone() }).unwrap().plan().clone();
    let experts = held(&roomy, Tier::Vram, &[Account::Experts]);
    Options { vram: Some(roomy.bytes.vram - Bytes(experts.0 * 2 / 3)), ..options }
}

#[test]
fn no_request_compiles_a_kernel_after_all_are_compiled_ahead() {
    let files = Conversions::of(&tiny("qwen35moe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let folder = TempDir::new().unwrap();
    use_rig(Rig { warms_software: true, ..usual_rig() });
    let options = Options {
        context: Some(700),
        ubatch: Some(300),
        parallel: 3,
        draft: Draft::Auto,
        draft_min: 1,
        compile_ahead: true,
        cache_dir: Some(folder.path().into()),
        gpu_features: Features { float_matrices: false, ..cpu().gpu_features },
        ..lavapipe()
    };
    let mut engine = load(&model, &with_few_experts(&model, options));
    let compiled = engine.compiled_kernels();
    assert_eq!(fs::read_dir(folder.path().join("pipelines-1")).unwrap().count(), 1);

    let mut random = Random(1);
    let ids = [(); 3].map(|()| engine.sequence().unwrap());
    for round in 0..10 {
        let busy = &ids[..1 + round % 3];
        for &id in busy {
            let length = 2 + (random.below(600) >> random.below(8));
            engine
                .submit(id, greedy(&seeded(random.bits(), length).repeat(2)[..length + 1], 1 + random.below(4)))
                .unwrap();
        }
        run_all(&mut engine, busy);
        assert_eq!(engine.compiled_kernels(), compiled, "in round {round}");
    }
}

#[test]
fn the_expert_cache_starts_with_what_the_last_run_used_most() {
    let files = Conversions::of(&tiny("deepmoe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let folder = TempDir::new().unwrap();
    let options = Options {
        device: lavapipe().device,
        context: Some(64),
        ubatch: Some(16),
        cpu_share: false,
        ..on_disk(folder.path())
    };
    let options = with_few_experts(&model, options);
    let first_hit_rate = |salt: &str| {
        let mut engine = load(&model, &options);
        let before = engine.statistics().expert_bytes;
        answer(&mut engine, Request { cache_salt: Some(salt.into()), ..greedy(&[7; 12], 1) });
        let after = engine.statistics().expert_bytes;
        let hits = (after.vram - before.vram).0 as f64;
        hits / (hits + (after.ram - before.ram).0 as f64)
    };
    let cold = first_hit_rate("a");
    let warm = first_hit_rate("b");
    assert!(warm > cold + 0.2, "{cold} and then {warm}");

    outcore::clear_cache(folder.path()).unwrap();
    assert_eq!(first_hit_rate("c"), cold);
}

#[test]
fn a_checkpoint_inside_a_long_message_costs_no_step() {
    let files = Conversions::of(&tiny("qwen35"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let prompt = seeded(1, 1100);
    let edited = [&prompt[..150], &seeded(2, 3)].concat();
    for device in [cpu(), lavapipe()] {
        let options = Options { context: Some(1200), ubatch: Some(1200), ..device };
        let mut engine = load(&model, &options);
        let expected = answer(&mut engine, Request { cache_salt: Some("apart".into()), ..greedy(&edited, 2) });
        let before = engine.statistics().steps;
        answer(&mut engine, greedy(&prompt, 1));
        assert_eq!(engine.statistics().steps - before, 2, "the prompt, and its last token");
        let found = answer(&mut engine, greedy(&edited, 2));
        assert_eq!((found.cached_tokens, found.logits_digest), (112, expected.logits_digest));
    }
}

#[test]
fn the_self_check_runs_a_models_own_pipelines_once() {
    let files = Conversions::of(&tiny("qwen35moe"));
    let model = open(&files.by_us(BlockType::Q8_0));
    let folder = TempDir::new().unwrap();
    use_rig(Rig { warms_software: true, skip_self_check: false, ..usual_rig() });
    let options = Options {
        context: Some(300),
        ubatch: Some(40),
        vram: Some(Bytes::mib(1024)),
        cache_dir: Some(folder.path().into()),
        gpu_features: Features { integer_matrices: false, float_matrices: false, ..cpu().gpu_features },
        ..lavapipe()
    };
    let mut engine = load(&model, &options);
    assert_eq!(engine.take_notices(), []);
    assert_eq!(fs::read_dir(folder.path().join("self-checks-1")).unwrap().count(), 1);
    let checked = engine.compiled_kernels();
    let id = engine.sequence().unwrap();
    for length in [3, 14, 40] {
        engine.submit(id, greedy(&seeded(length as u64, length), 3)).unwrap();
        run_all(&mut engine, &[id]);
        assert_eq!(engine.compiled_kernels(), checked, "a prompt of {length} ran a pipeline that was not checked");
    }
    drop(engine);
    assert!(load(&model, &options).compiled_kernels() < checked, "the second load checked them again");
}

#[test]
#[ignore = "it compiles every family's kernels, which takes lavapipe many minutes"]
fn every_family_passes_the_check_of_its_own_pipelines() {
    use_rig(Rig { warms_software: true, skip_self_check: false, ..usual_rig() });
    for name in FAMILIES {
        let options =
            Options { context: Some(300), vram: Some(Bytes::mib(1024)), gpu_features: Features::ALL, ..lavapipe() };
        assert_eq!(load(&open(&tiny(name)), &options).take_notices(), [], "{name}");
    }
}
