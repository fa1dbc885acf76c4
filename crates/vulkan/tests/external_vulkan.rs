//! Every kernel against the scalar code, on every usable Vulkan device.

mod cold_cache;

use std::sync::OnceLock;

use outcore_cpu::{Cpu, Isa};
use outcore_formats::BlockType;
use outcore_ops::probe::{Probe, RecurrentForm, Step};
use outcore_ops::{Activation, Decay, ExpertGroups, KvType, Pairing, RoutingRule, Scoring, Shortlist, Tier};
use outcore_vulkan::{Description, DeviceKind, Features, Gpu, Workaround, devices};

use self::cold_cache::{ColdCache, Routed};

const PORTABLE: Features = Features { float_matrices: false, ..Features::ALL };
const NO_MATRICES: Features = Features { integer_matrices: false, ..PORTABLE };

fn gpus(allowed: Features) -> Vec<Gpu> {
    let usable: Vec<_> = devices().unwrap().into_iter().filter(|device| device.unusable.is_none()).collect();
    assert!(!usable.is_empty(), "these tests need a Vulkan device: run tools/test");
    let open = |device: &Description| {
        let gpu = Gpu::open(device, allowed).unwrap();
        // A real card is checked with the features that it has. Lavapipe must have all, or some kernels would not run.
        assert!(device.kind != DeviceKind::Software || gpu.features() == allowed, "lavapipe lacks a feature");
        gpu
    };
    // NVIDIA's driver stops loading once a process has unloaded it a few dozen times.
    static KEPT_OPEN: OnceLock<Vec<Gpu>> = OnceLock::new();
    KEPT_OPEN.get_or_init(|| usable.iter().map(open).collect());
    usable.iter().map(open).collect()
}

fn probe(kinds: &[BlockType]) -> Probe {
    Probe { kinds: kinds.to_vec(), width: 512, ..Probe::default() }
}

/// One sequence in chunks of these sizes.
fn chunks(sizes: &[usize]) -> Vec<Step> {
    sizes.iter().map(|&tokens| vec![(0, tokens)]).collect()
}

fn assert_same(found: &[Vec<f32>], expected: &[Vec<f32>], what: &str) {
    let (found, expected) = (found.concat(), expected.concat());
    assert!(found.len() == expected.len() && expected.iter().all(|logit| logit.is_finite()));
    if let Some(at) = (0..found.len()).find(|&at| found[at].to_bits() != expected[at].to_bits()) {
        panic!("{what}: logit {at} is {}, not {}", found[at], expected[at]);
    }
}

fn scalar(probe: &Probe, steps: &[Step]) -> Vec<Vec<f32>> {
    probe.run(&Cpu::new(Isa::Scalar, 2).unwrap(), Tier::Ram, steps).unwrap()
}

fn check_portable(probe: &Probe, steps: &[Step], feature_sets: &[Features]) {
    let expected = scalar(probe, steps);
    for (&features, tier) in feature_sets.iter().zip([Tier::Vram, Tier::Ram].into_iter().cycle()) {
        for gpu in gpus(features) {
            assert_same(&probe.run(&gpu, tier, steps).unwrap(), &expected, &format!("{probe:?} with {features}"));
        }
    }
}

/// Float matrix units have bits of their own, which must be close to the scalar ones and the same for every cut.
fn check_exact(probe: &Probe, cuts: &[Vec<Step>]) {
    let expected = scalar(probe, &cuts[0]).concat();
    for gpu in gpus(Features::ALL) {
        let first = probe.run(&gpu, Tier::Vram, &cuts[0]).unwrap();
        let error: f32 = first.concat().iter().zip(&expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let error = (error / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt();
        assert!(error < 0.01, "{probe:?} is off by {error}");
        for steps in &cuts[1..] {
            assert_same(&probe.run(&gpu, Tier::Ram, steps).unwrap(), &first, &format!("{probe:?} in {steps:?}"));
        }
    }
}

/// All matrices have one width, since most of the time goes on compiling kernels.
fn one_width(kind: BlockType) -> Probe {
    Probe { query_heads: 8, ..probe(&[kind]) }
}

/// Only a real card compiles quickly enough to try every type.
fn all_types_or(few: &[BlockType]) -> &[BlockType] {
    if outcore_vulkan::choose(&devices().unwrap()).is_some() { &BlockType::ALL } else { few }
}

/// Floats, and blocks with one minimum, with two, with a table and two scales, with two float scales, and with digits.
const FORMS: [BlockType; 8] = {
    use BlockType::*;
    [F32, F16, BF16, Q4_K, Q2_K, IQ2_S, NVFP4, F8_E4M3]
};

#[test]
fn every_form_of_block_has_the_scalar_bits_with_any_features() {
    for &kind in all_types_or(&FORMS) {
        let sets = [Features::NONE, PORTABLE, NO_MATRICES];
        check_portable(&one_width(kind), &chunks(&[70, 1]), &sets[..if kind.is_quantized() { 3 } else { 2 }]);
    }
}

#[test]
fn every_other_type_has_the_scalar_bits() {
    // Each type's own code is its unpacking, which these steps run in a tile and straight from registers.
    for kind in BlockType::ALL.into_iter().filter(|kind| !FORMS.contains(kind)) {
        check_portable(&one_width(kind), &chunks(&[33, 2]), &[PORTABLE]);
    }
}

#[test]
fn short_groups_and_every_tile() {
    let probe = Probe {
        width: 288,
        query_heads: 6,
        head_size: 16,
        head_norms: false,
        pairing: Pairing::Adjacent,
        ..probe(&[BlockType::Q5_0, BlockType::MXFP4, BlockType::BF16])
    };
    check_portable(&probe, &chunks(&[40, 9, 7, 2]), &[PORTABLE, Features::NONE]);
}

#[test]
fn grouped_matrices() {
    use BlockType::{BF16, F32, Q4_K, Q8_0};
    let small = Probe { width: 64, query_heads: 2, kv_heads: 1, head_size: 16, ..probe(&[F32]) };
    let quantized = Probe { grouped: vec![(Q8_0, 96), (Q4_K, 256)], ..small.clone() };
    check_portable(&quantized, &chunks(&[33, 2, 1]), &[PORTABLE, Features::NONE]);
    let floats = Probe { grouped: vec![(BF16, 288), (F32, 32)], packed: true, ..small };
    check_portable(&floats, &chunks(&[33, 1]), &[PORTABLE]);
    check_exact(&floats, &[chunks(&[34]), chunks(&[33, 1])]);
}

#[test]
fn exported_values_are_written_though_fused() {
    let probe = Probe { width: 64, head_size: 16, exports: true, ..probe(&[BlockType::Q8_0; 2]) };
    check_portable(&probe, &[vec![(0, 17), (1, 3)], vec![(1, 1)]], &[PORTABLE]);
}

#[test]
fn experts_of_paired_blocks_in_short_groups() {
    let probe = Probe { width: 640, query_heads: 3, kv_heads: 1, experts: Some((5, 3)), ..probe(&[BlockType::Q2_0]) };
    check_portable(&probe, &chunks(&[11, 1]), &[PORTABLE]);
}

#[test]
fn wide_rows() {
    let probe = Probe {
        width: 16896,
        hidden: Some(256),
        query_heads: 2,
        kv_heads: 1,
        head_size: 16,
        ..probe(&[BlockType::Q4_0])
    };
    check_portable(&probe, &chunks(&[1]), &[PORTABLE]);
}

#[test]
fn thin_matrices_have_the_same_bits_when_their_groups_are_shared_out() {
    let probe = Probe {
        width: 8480,
        hidden: Some(32),
        query_heads: 2,
        kv_heads: 1,
        head_size: 16,
        ..probe(&[BlockType::BF16])
    };
    check_portable(&probe, &chunks(&[3]), &[PORTABLE]);
    check_exact(&Probe { packed: true, ..probe }, &[chunks(&[20]), chunks(&[17, 3])]);
}

#[test]
fn experts_alone_and_in_tiles() {
    let probe = Probe { width: 256, experts: Some((5, 3)), ..probe(&[BlockType::Q4_K, BlockType::F16]) };
    check_portable(&probe, &chunks(&[90, 11, 2, 1]), &[PORTABLE, Features::NONE]);
}

/// A miss that is fetched crosses PCIe once, and any other once for each slot that has chosen it.
#[test]
fn a_missed_expert_crosses_pcie_once_for_all_its_tokens() {
    let probe = Probe { width: 64, head_size: 16, experts: Some((64, 4)), ..probe(&[BlockType::Q8_0; 2]) };
    let steps = [vec![(0, 8)], vec![(0, 4), (1, 4), (2, 4)]];
    let expected = scalar(&probe, &steps);
    for gpu in gpus(PORTABLE) {
        let cold = ColdCache { gpu, steps: Default::default() };
        assert_same(&probe.run(&cold, Tier::Vram, &steps).unwrap(), &expected, "with every expert missed");
        for Routed { mut chosen, mut fetched } in std::mem::take(&mut *cold.steps.lock().unwrap()) {
            chosen.sort_unstable();
            fetched.sort_unstable();
            let shared: Vec<usize> = chosen.chunk_by(usize::eq).filter_map(|slots| slots.get(1).copied()).collect();
            assert!(!shared.is_empty());
            assert_eq!(fetched, shared);
        }
    }
}

#[test]
fn experts_with_tables() {
    for &kind in all_types_or(&[BlockType::IQ3_S]) {
        check_portable(&Probe { experts: Some((5, 3)), ..one_width(kind) }, &chunks(&[11, 1]), &[PORTABLE]);
    }
}

fn ragged() -> Vec<Step> {
    vec![vec![(0, 250), (1, 3)], vec![(1, 1), (2, 17), (0, 9)], vec![(0, 1), (2, 1)], vec![(0, 3)], vec![(0, 1)]]
}

#[test]
fn long_and_ragged_attention() {
    for (query_heads, kv_heads, head_size) in [(2, 2, 80), (18, 1, 16), (2, 1, 256)] {
        let probe = Probe { width: 64, query_heads, kv_heads, head_size, ..probe(&[BlockType::Q8_0]) };
        check_portable(&probe, &ragged(), &[PORTABLE]);
    }
}

#[test]
fn attention_on_float_units_is_the_same_for_every_cut() {
    let alone = vec![vec![(0, 127)], vec![(0, 2)], vec![(0, 135)], vec![(1, 4)], vec![(2, 18)]];
    for (query_heads, kv_heads, head_size) in [(6, 2, 48), (8, 1, 128), (34, 1, 16), (1, 1, 256), (6, 1, 176)] {
        let probe = Probe { width: 64, query_heads, kv_heads, head_size, ..probe(&[BlockType::F32]) };
        check_exact(&probe, &[ragged(), alone.clone()]);
    }
}

#[test]
fn attention_in_tiles_is_the_same_if_it_assumes_no_layout() {
    let probe = Probe { width: 64, query_heads: 6, kv_heads: 2, head_size: 48, ..probe(&[BlockType::F32]) };
    for (direct, other) in gpus(Features::ALL).into_iter().zip(gpus(Features { matrix_layout: false, ..Features::ALL }))
    {
        let [found, expected] = [&other, &direct].map(|gpu| probe.run(gpu, Tier::Vram, &chunks(&[140])).unwrap());
        assert_same(&found, &expected, "without matrix-layout");
    }
}

#[test]
fn quantized_histories() {
    use KvType::{F16, Q4_0, Q8_0};
    for (kv_types, head_size) in [([Q8_0, Q4_0], 160), ([Q4_0, F16], 32), ([F16, Q8_0], 128)] {
        let probe = Probe { width: 64, head_size, kv_types, ..probe(&[BlockType::F32]) };
        check_portable(&probe, &chunks(&[130, 1]), &[PORTABLE, Features::NONE]);
        check_exact(&probe, &[chunks(&[131]), chunks(&[100, 30, 1])]);
    }
}

#[test]
fn matrices_on_float_units_are_the_same_for_every_cut() {
    let cuts = [chunks(&[90]), chunks(&[1, 20, 66, 3])];
    check_exact(&Probe { width: 288, ..probe(&[BlockType::F16]) }, &cuts);
    check_exact(&Probe { width: 64, experts: Some((3, 3)), ..probe(&[BlockType::BF16]) }, &cuts);
}

#[test]
fn packed_weights_have_the_bits_of_raw_ones() {
    // Five groups, the last of them short, take the kernel of few tokens through more than one round.
    let dense = Probe { width: 1120, query_heads: 2, head_size: 16, ..probe(&[BlockType::F16]) };
    let routed = Probe { width: 160, experts: Some((3, 2)), kinds: vec![BlockType::BF16], ..dense.clone() };
    // So many tokens have a dense matrix unpacked before they use it.
    let expanded = Probe { width: 288, ..dense.clone() };
    for (raw, steps) in [(dense, chunks(&[66, 33, 1])), (routed, chunks(&[17, 3])), (expanded, chunks(&[256]))] {
        let packed = Probe { packed: true, ..raw.clone() };
        let expected = raw.run(&Cpu::new(Isa::best(), 2).unwrap(), Tier::Ram, &steps).unwrap();
        for gpu in gpus(PORTABLE) {
            assert_same(&packed.run(&gpu, Tier::Ram, &steps).unwrap(), &expected, &format!("{packed:?}"));
        }
        for gpu in gpus(Features::ALL) {
            let whole = chunks(&[steps.iter().map(|step| step[0].1).sum()]);
            let expected = raw.run(&gpu, Tier::Vram, &whole).unwrap();
            assert_same(&packed.run(&gpu, Tier::Ram, &steps).unwrap(), &expected, &format!("{packed:?} on units"));
        }
    }
}

#[test]
fn a_history_of_many_segments_folds_in_rounds() {
    // Pages that are never written hold NaN, so the whole history is computed, on the smallest model.
    let probe = Probe { width: 32, query_heads: 2, kv_heads: 1, head_size: 16, ..probe(&[BlockType::Q8_0]) };
    let steps = chunks(&[6200, 1]);
    let expected = probe.run(&Cpu::new(Isa::best(), 2).unwrap(), Tier::Ram, &steps).unwrap();
    for gpu in gpus(PORTABLE) {
        assert_same(&probe.run(&gpu, Tier::Vram, &steps).unwrap(), &expected, "49 segments");
    }
}

#[test]
fn windows_sinks_and_shared_histories() {
    let probe = Probe { width: 64, head_size: 32, extras: true, ..probe(&[BlockType::F32]) };
    let cuts = [ragged(), vec![vec![(0, 100)], vec![(0, 20)], vec![(0, 144), (1, 4)], vec![(2, 18)]]];
    for (window, kv_types) in [((40, 48), [KvType::F16; 2]), ((130, 64), [KvType::Q8_0, KvType::Q4_0])] {
        let probe = Probe { window: Some(window), kv_types, ..probe.clone() };
        check_portable(&probe, &ragged(), &[PORTABLE]);
        check_exact(&probe, &cuts);
    }
}

#[test]
fn spans_whose_tokens_see_each_other() {
    let probe = Probe { width: 32, head_size: 16, blocks: true, window: Some((40, 16)), ..probe(&[BlockType::F32]) };
    // The first step is whole. In the second, which is split, a span crosses the end of a segment.
    let steps = [vec![(0, 125), (1, 9)], vec![(0, 4)]];
    check_portable(&probe, &steps, &[PORTABLE]);
    check_exact(&probe, &[steps.into()]);
}

#[test]
fn the_largest_heads() {
    let probe =
        Probe { width: 64, query_heads: 2, kv_heads: 1, head_size: 512, extras: true, ..probe(&[BlockType::F32]) };
    check_portable(&probe, &chunks(&[129, 1]), &[PORTABLE]);
    check_exact(&probe, &[chunks(&[130]), chunks(&[129, 1])]);
}

fn check_recurrent(form: RecurrentForm, extras: bool, tentative: usize, steps: &[Step]) {
    let probe = Probe {
        width: 64,
        head_size: 16,
        extras,
        tentative,
        kept: tentative.saturating_sub(1),
        ..probe(&[BlockType::Q8_0])
    };
    check_portable(&Probe { recurrent: Some(form), ..probe }, steps, &[PORTABLE]);
}

/// Steps whose runs have some tentative tokens, or only those.
fn drafts() -> Vec<Step> {
    vec![vec![(0, 19)], vec![(0, 2), (1, 5)], vec![(1, 3), (0, 4)], vec![(0, 1)], vec![(1, 4), (0, 3)]]
}

#[test]
fn latent_attention() {
    let small = Probe { width: 32, pairing: Pairing::Adjacent, ..probe(&[BlockType::F32]) };
    // With a short last tile of keys and of values, and with more heads than a workgroup takes.
    let plain = Probe { query_heads: 3, head_size: 112, latent: Some(96), ..small.clone() };
    let quantized =
        Probe { query_heads: 34, head_size: 96, latent: Some(64), kv_types: [KvType::Q8_0; 2], ..small.clone() };
    for probe in [plain, Probe { pairing: Pairing::Halves, ..quantized }] {
        check_portable(&probe, &chunks(&[129, 1]), &[PORTABLE]);
        check_exact(&probe, &[chunks(&[132]), chunks(&[100, 31, 1])]);
    }
}

#[test]
fn the_latent_of_deepseek() {
    let probe = Probe { width: 32, query_heads: 1, head_size: 576, latent: Some(512), ..probe(&[BlockType::F32]) };
    check_portable(&probe, &chunks(&[5]), &[PORTABLE]);
    check_exact(&probe, &[chunks(&[5])]);
}

#[test]
fn delta_nets() {
    check_recurrent(RecurrentForm::delta_net(32), false, 0, &ragged());
    check_recurrent(RecurrentForm::delta_net(128), false, 0, &chunks(&[1, 19, 2, 1]));
    let heads = RecurrentForm::mamba(64, 96).heads;
    check_recurrent(RecurrentForm { heads, delta: Some((Decay::PerHead, Activation::Sigmoid)) }, false, 3, &drafts());
}

#[test]
fn decays_for_each_channel() {
    check_recurrent(RecurrentForm::kda(128, Some(-5.0)), false, 0, &chunks(&[1, 19, 2, 1]));
    check_recurrent(RecurrentForm::kda(32, None), false, 3, &drafts());
}

#[test]
fn mamba() {
    check_recurrent(RecurrentForm::mamba(128, 64), true, 0, &chunks(&[1, 19, 2, 1]));
    check_recurrent(RecurrentForm::mamba(48, 80), false, 3, &drafts());
    // No workgroup takes the whole of a head whose keys are so much longer than its values.
    check_recurrent(RecurrentForm::mamba(256, 16), false, 0, &[vec![(0, 9), (1, 2)], vec![(1, 1), (0, 1)]]);
}

#[test]
fn sparse_attention_and_hyper_connections() {
    let probe = Probe { width: 64, query_heads: 6, sparse_size: Some(32), ..probe(&[BlockType::F32]) };
    check_portable(&probe, &ragged(), &[PORTABLE]);
    let drafts = [chunks(&[131]), drafts()].concat();
    let wide = Probe { width: 256, query_heads: 2, pairing: Pairing::Adjacent, tentative: 3, kept: 2, ..probe.clone() };
    check_portable(&wide, &drafts, &[Features::NONE]);
    check_exact(&probe, &[chunks(&[160]), chunks(&[100, 57, 2, 1])]);
}

#[test]
fn biases_scales_and_every_activation() {
    for activation in [Activation::Gelu, Activation::ClampedSilu] {
        let probe = Probe { width: 64, experts: Some((5, 2)), extras: true, activation, ..probe(&[BlockType::Q8_0]) };
        check_portable(&probe, &chunks(&[20, 1]), &[PORTABLE]);
    }
}

#[test]
fn every_way_of_routing_with_head_gates_limits_and_squares() {
    let groups = |sums_two| Some(ExpertGroups { count: 5, used: 2, sums_two });
    let rule = |scoring, groups, normalized| RoutingRule { scoring, groups, normalized, scale: 1.5 };
    let base = Probe { width: 64, head_size: 16, experts: Some((40, 6)), ..probe(&[BlockType::Q8_0]) };
    let biased = Probe { selection_bias: true, ..base.clone() };
    let limited = Probe { activation: Activation::LimitedSilu(0.5), ..base.clone() };
    for probe in [
        Probe { routing: rule(Scoring::Softmax, groups(false), false), head_gates: true, ..base },
        Probe { routing: rule(Scoring::Sigmoid, groups(true), true), activation: Activation::Relu, ..biased },
        Probe { routing: rule(Scoring::SqrtSoftplus, None, true), given_experts: true, ..limited },
    ] {
        check_portable(&probe, &chunks(&[20, 1]), &[PORTABLE]);
    }
}

/// The usable devices with another chip's workaround, and with submissions so short that most dispatches are cut.
fn posing(workaround: Workaround, allowed: Features) -> Vec<Gpu> {
    let open = |gpu: &Gpu| Gpu::open(&gpu.description().clone().posing(workaround, 1 << 20), allowed).unwrap();
    gpus(allowed).iter().map(open).collect()
}

#[test]
fn smaller_tiles_and_short_submissions_have_the_scalar_bits() {
    let kinds = [BlockType::Q6_K, BlockType::BF16, BlockType::F8_E4M3];
    let recurrent = Some(RecurrentForm::delta_net(32));
    let routed = Probe { width: 256, experts: Some((3, 2)), packed: true, recurrent, ..probe(&kinds) };
    let dense = Probe { width: 256, ..probe(&kinds[..1]) };
    let cases = [
        (Workaround::FewRegisters, NO_MATRICES, routed, chunks(&[131, 20])),
        (Workaround::FewerFragments, PORTABLE, dense, chunks(&[131])),
    ];
    for (workaround, features, probe, steps) in cases {
        let expected = probe.run(&Cpu::new(Isa::best(), 2).unwrap(), Tier::Ram, &steps).unwrap();
        for gpu in posing(workaround, features) {
            assert_same(&probe.run(&gpu, Tier::Ram, &steps).unwrap(), &expected, workaround.name());
        }
    }
}

#[test]
fn attention_under_a_workaround_has_the_bits_that_it_should() {
    let steps = chunks(&[130]);
    let with_heads =
        |head_size| Probe { width: 64, query_heads: 2, kv_heads: 1, head_size, ..probe(&[BlockType::F32]) };
    for (workaround, probe) in
        [(Workaround::NoMaskingOnUnits, with_heads(32)), (Workaround::FewerFragments, with_heads(272))]
    {
        for gpu in posing(workaround, Features::ALL) {
            assert_same(&probe.run(&gpu, Tier::Vram, &steps).unwrap(), &scalar(&probe, &steps), workaround.name());
        }
    }
    let probe = Probe { kv_types: [KvType::Q8_0; 2], ..with_heads(96) };
    for (usual, other) in gpus(Features::ALL).into_iter().zip(posing(Workaround::FewerFragments, Features::ALL)) {
        let [found, expected] = [&other, &usual].map(|gpu| probe.run(gpu, Tier::Vram, &steps).unwrap());
        assert_same(&found, &expected, "shorter tiles of quantized KV");
    }
}

/// The CPU's candidates, whose logits may be rounded otherwise.
#[test]
fn a_shortlist_is_rescored_from_each_form_of_table() {
    use BlockType::{BF16, F8_E4M3, F32, IQ2_S, NVFP4, Q2_0, Q2_K, Q4_K, Q6_K};
    let small = Probe { query_heads: 2, kv_heads: 1, head_size: 16, vocabulary: 1500, ..probe(&[BlockType::Q8_0]) };
    let gpus = gpus(PORTABLE);
    for &kind in all_types_or(&[F32, BF16, Q4_K, Q6_K, Q2_K, Q2_0, IQ2_S, NVFP4, F8_E4M3]) {
        let probe = Probe { rescoring: Some(kind), extras: kind == Q2_0, ..small.clone() };
        let steps = chunks(&[2]);
        let expected = scalar(&probe, &steps).concat();
        assert_eq!(expected.len(), 2 * 2 * Shortlist::CANDIDATES);
        for gpu in &gpus {
            let found = probe.run(gpu, Tier::Ram, &steps).unwrap().concat();
            for (found, expected) in found.chunks(2).zip(expected.chunks(2)) {
                let is_close = (found[1] - expected[1]).abs() < 1e-4 * (1.0 + expected[1].abs());
                assert!(found[0].to_bits() == expected[0].to_bits() && is_close, "{kind}: {found:?} for {expected:?}");
            }
        }
    }
}
