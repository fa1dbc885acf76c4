//! Every instruction set against the scalar definitions, bit for bit.

use half::f16;
use outcore_formats::BlockType;
use outcore_ops::Random;
use outcore_ops::layout::{self, PAGE, STRIP};
use outcore_ops::page::{self, HeadFormat};
use outcore_ops::probe::{Probe, RecurrentForm, Step, set_scales};
use outcore_ops::scalar::Fold;
use outcore_ops::{Activation, Backend, Error, Heads, KvType, MemoryId, Pairing, SlabOwner, Tier};

#[cfg(target_arch = "x86_64")]
use crate::kernels::simd::{Vectorized, emulated::Emulated};
use crate::kernels::{Form, Kernels, MatMulTask, Queries, Scalar, Workspace};
use crate::{Cpu, Isa};

/// The kernels that this machine can run, apart from the scalar ones.
fn vectorized() -> Vec<(String, Box<dyn Kernels>)> {
    let real = Isa::available().into_iter().skip(1).map(|isa| (isa.to_string(), isa.kernels().unwrap()));
    #[cfg(target_arch = "x86_64")]
    let real = real.chain([("16 emulated lanes".into(), Box::new(Vectorized(Emulated)) as _)]);
    real.collect()
}

fn bits(floats: &[f32]) -> Vec<u32> {
    floats.iter().map(|x| x.to_bits()).collect()
}

fn probe(kinds: &[BlockType], width: usize, [query_heads, kv_heads, head_size]: [usize; 3]) -> Probe {
    let kinds = kinds.to_vec();
    let pairing = Pairing::Adjacent;
    Probe { kinds, width, query_heads, kv_heads, head_size, head_norms: false, pairing, ..Probe::default() }
}

/// Steps in which each sequence that has tokens left takes the next of `sizes`, round and round.
fn cut(lengths: &[usize], sizes: &[usize]) -> Vec<Step> {
    let mut left = lengths.to_vec();
    let mut sizes = sizes.iter().cycle();
    let mut steps = Vec::new();
    while left.iter().any(|&left| left > 0) {
        let take = |(sequence, left): (usize, &mut usize)| {
            let tokens = (*left).min(*sizes.next().unwrap());
            *left -= tokens;
            (tokens > 0).then_some((sequence, tokens))
        };
        steps.push(left.iter_mut().enumerate().filter_map(take).collect());
    }
    steps
}

fn assert_same_bits(probe: &Probe, lengths: &[usize]) {
    let run = |kernels, threads, sizes: &[usize]| {
        probe.run(&Cpu::with_kernels(kernels, threads).unwrap(), Tier::Ram, &cut(lengths, sizes)).unwrap().concat()
    };
    let expected = run(Box::new(Scalar), 2, &[usize::MAX]);
    assert!(expected.iter().all(|logit| logit.is_finite()), "{probe:?}");
    // The integer sum of a single block is 0 now and then.
    assert!(expected.iter().filter(|logit| !logit.is_normal()).count() <= expected.len() / 1000, "{probe:?}");
    for (threads, sizes) in [(1, &[usize::MAX][..]), (2, &[1]), (5, &[7, 2, 3, 33, 1])] {
        for (name, kernels) in vectorized() {
            let found = run(kernels, threads, sizes);
            assert!(bits(&found) == bits(&expected), "{name}, {threads} threads, steps of {sizes:?}: {probe:?}");
        }
    }
}

#[test]
fn dense_layers_of_every_type() {
    assert_same_bits(&probe(&BlockType::ALL, 256, [4, 2, 64]), &[19, 3]);
}

#[test]
fn experts_of_every_type() {
    assert_same_bits(&Probe { experts: Some((5, 2)), ..probe(&BlockType::ALL, 256, [2, 1, 128]) }, &[17, 2]);
}

#[test]
fn a_short_last_group() {
    assert_same_bits(&probe(&[BlockType::Q4_0, BlockType::MXFP4, BlockType::BF16], 576, [9, 3, 64]), &[9]);
}

#[test]
fn packed_weights_have_the_bits_of_raw_ones() {
    for (width, experts) in [(608, None), (96, Some((3, 2)))] {
        let raw = Probe { experts, ..probe(&[BlockType::F16, BlockType::BF16], width, [4, 2, 16]) };
        let packed = Probe { packed: true, ..raw.clone() };
        assert!(Probe::like(&packed.graph()).packed && !Probe::like(&raw.graph()).packed);
        let run = |probe: &Probe| probe.run(&Cpu::new(Isa::Scalar, 2).unwrap(), Tier::Ram, &cut(&[3], &[3])).unwrap();
        assert_eq!(bits(&run(&packed)[0]), bits(&run(&raw)[0]));
        assert_same_bits(&packed, &[14, 2]);
    }
}

#[test]
fn grouped_matrices() {
    let grouped = vec![(BlockType::Q4_0, 96), (BlockType::Q6_K, 256), (BlockType::F16, 32)];
    assert_same_bits(&Probe { grouped, packed: true, ..probe(&[BlockType::F32], 32, [2, 1, 16]) }, &[9]);
}

#[test]
fn exported_rows_are_the_values_and_change_no_logit() {
    let plain = probe(&[BlockType::Q8_0; 2], 32, [2, 1, 16]);
    let exporting = Probe { exports: true, ..plain.clone() };
    let run = |probe: &Probe| probe.run(&Cpu::new(Isa::Scalar, 2).unwrap(), Tier::Ram, &cut(&[5], &[3])).unwrap();
    let (logits, rows) = (run(&plain).concat(), run(&exporting).concat());
    let width = exporting.graph().exported_width();
    for (position, (row, logits)) in rows.chunks(width + plain.logits()).zip(logits.chunks(plain.logits())).enumerate()
    {
        let mut input = Random(position as u64);
        assert!(row[..plain.width].iter().all(|&value| value == input.signed()));
        assert_eq!(bits(&row[width..]), bits(logits));
    }
    assert_same_bits(&Probe { width: 2080, hidden: Some(32), ..exporting }, &[2]);
}

#[test]
fn a_row_that_threads_share() {
    assert_same_bits(&probe(&[BlockType::Q8_0], 2080, [2, 2, 16]), &[2]);
}

#[test]
fn kv_of_several_segments() {
    let shapes = [[14, 2, 16], [2, 2, 64], [2, 1, 80], [4, 1, 128], [1, 1, Heads::MAX_SIZE]];
    for (index, heads) in shapes.into_iter().enumerate() {
        let pairing = [Pairing::Adjacent, Pairing::Halves][index % 2];
        let head_norms = index >= 2;
        assert_same_bits(&Probe { pairing, head_norms, ..probe(&[BlockType::Q8_0], 32, heads) }, &[270, 129, 5]);
    }
}

#[test]
fn quantized_kv() {
    use KvType::{F16, Q4_0, Q8_0};
    for (kv_types, size) in [([Q8_0, Q4_0], 96), ([Q4_0, F16], 32), ([F16, Q8_0], Heads::MAX_SIZE)] {
        assert_same_bits(&Probe { kv_types, ..probe(&[BlockType::Q8_0], 64, [4, 2, size]) }, &[140, 5]);
    }
}

#[test]
fn latent_attention() {
    for (heads, latent, kv_type) in [([5, 1, 48], 32, KvType::F16), ([1, 1, Heads::MAX_KEY_SIZE], 512, KvType::Q8_0)] {
        let probe = Probe { latent: Some(latent), kv_types: [kv_type; 2], ..probe(&[BlockType::Q8_0], 32, heads) };
        assert_same_bits(&probe, &[132, 3]);
    }
}

#[test]
fn sliding_windows_sinks_and_shared_kv() {
    let probe = Probe { extras: true, ..probe(&[BlockType::Q8_0], 32, [4, 2, 32]) };
    for window in [(17, 16), (130, 64)] {
        assert_same_bits(&Probe { window: Some(window), ..probe.clone() }, &[300, 40]);
    }
}

#[test]
fn the_tokens_of_a_span_see_each_other_and_no_others_do() {
    let probe = Probe { blocks: true, window: Some((17, 16)), ..probe(&[BlockType::Q8_0], 32, [2, 1, 16]) };
    let run = |kernels, threads, steps: &[Step]| {
        bits(&probe.run(&Cpu::with_kernels(kernels, threads).unwrap(), Tier::Ram, steps).unwrap().concat())
    };
    let [short, long] = [2, 3].map(|tokens| run(Box::new(Scalar), 1, &cut(&[tokens], &[tokens])));
    let rows: Vec<bool> = short.chunks(probe.logits()).zip(long.chunks(probe.logits())).map(|(a, b)| a == b).collect();
    assert_eq!(rows, [true, false]);

    // The third step's span crosses the end of a segment, and threads share its segments.
    let steps = [vec![(0, 120), (1, 5)], vec![(0, 5)], vec![(0, 4)], vec![(1, 130), (0, 16)]];
    let expected = run(Box::new(Scalar), 1, &steps);
    for (name, kernels) in vectorized() {
        assert!(run(kernels, 3, &steps) == expected, "{name}");
    }
}

#[test]
fn recurrent_layers_biases_and_every_activation() {
    for (form, activation) in [
        (RecurrentForm::delta_net(32), Activation::Gelu),
        (RecurrentForm::delta_net(128), Activation::ClampedSilu),
        (RecurrentForm::kda(64, None), Activation::Silu),
        (RecurrentForm::kda(32, Some(-5.0)), Activation::Silu),
        (RecurrentForm::mamba(128, 80), Activation::Silu),
    ] {
        let probe = Probe { extras: true, experts: Some((4, 2)), ..probe(&[BlockType::Q8_0], 64, [2, 1, 32]) };
        assert_same_bits(&Probe { recurrent: Some(form), activation, ..probe }, &[40, 5]);
    }
}

#[test]
fn head_gates_limits_and_experts_without_a_gate() {
    // A row this wide is otherwise cut among threads.
    for (activation, heads) in [(Activation::Relu, [17, 1, 128]), (Activation::LimitedSilu(0.5), [2, 1, 32])] {
        let probe = Probe { head_gates: true, experts: Some((4, 2)), ..probe(&[BlockType::Q8_0], 64, heads) };
        assert_same_bits(&Probe { activation, given_experts: true, ..probe }, &[9, 2]);
    }
}

#[test]
fn scalar_kernels_ignore_threads_and_steps() {
    let probe = Probe { experts: Some((4, 2)), ..probe(&[BlockType::Q4_0, BlockType::F16], 64, [4, 2, 16]) };
    let run = |threads, sizes: &[usize]| {
        probe.run(&Cpu::new(Isa::Scalar, threads).unwrap(), Tier::Ram, &cut(&[140, 3], sizes)).unwrap()
    };
    assert_eq!(run(1, &[usize::MAX]), run(3, &[1, 7, 2]));
}

/// `[input][row]`, for rows stored as in GGUF.
fn matmul(kernels: &dyn Kernels, kind: BlockType, columns: usize, stored: &[u8], inputs: &[f32]) -> Vec<f32> {
    let rows = stored.len() / kind.bytes(columns);
    let mut strips = vec![0; rows / STRIP * layout::strip_bytes(kind, columns)];
    layout::repack(kind, columns, stored, &mut strips);
    let encode = |input: &[f32]| {
        let Some(form) = Form::of(kind) else { return input.to_vec() };
        let mut out = vec![0.0; kernels.encoded_bytes(form, columns) / size_of::<f32>()];
        kernels.encode(form, input, bytemuck::cast_slice_mut(&mut out));
        out
    };
    let encoded: Vec<Vec<f32>> = inputs.chunks(columns).map(encode).collect();
    let inputs: Vec<&[u8]> = encoded.iter().map(|input| bytemuck::cast_slice(input)).collect();
    let mut out = vec![f32::NAN; inputs.len() * rows];
    let product = MatMulTask { kind, columns, packing: None, strips: &strips, inputs: &inputs };
    kernels.matmul(product, &mut Workspace::default(), &mut |input, strip, results| {
        out[input * rows..][..rows][strip * STRIP..][..results.len()].copy_from_slice(results);
    });
    out
}

fn assert_same_matmuls(kind: BlockType, columns: usize, stored: &[u8], inputs: &[f32]) {
    let expected = matmul(&Scalar, kind, columns, stored, inputs);
    assert!(expected.iter().all(|x| x.is_finite()));
    for (name, kernels) in vectorized() {
        let found = matmul(&*kernels, kind, columns, stored, inputs);
        let count = inputs.len() / columns;
        assert!(bits(&found) == bits(&expected), "{name}: {kind}, {columns} columns, {count} inputs");
    }
}

#[test]
fn matmuls_of_any_shape() {
    let mut random = Random(3);
    for kind in BlockType::ALL {
        for count in [1, 1, 1, 2, 3, 5, 6, 11, 19, MatMulTask::MAX_INPUTS] {
            let block = kind.block().0.max(layout::BLOCK);
            let columns = block * (1 + random.below(768 / block));
            let strips = 1 + random.below(11);
            let stored = random.weights(kind, columns, strips * STRIP);
            // Some blocks are zero, and some so small that they settle to it.
            let sizes: Vec<f32> =
                (0..count * columns / 32).map(|_| [0.0, 1e-30, 1e-9, 1.0, 1e4][random.below(5)]).collect();
            let inputs: Vec<f32> = (0..count * columns).map(|index| random.signed() * sizes[index / 32]).collect();
            assert_same_matmuls(kind, columns, &stored, &inputs);
        }
    }
}

#[test]
fn extreme_values_do_not_saturate() {
    for kind in BlockType::ALL.into_iter().filter(|kind| kind.is_quantized()) {
        let mut stored: Vec<u8> =
            (0..16).flat_map(|row| vec![[0, 0x7f, 0x80, 0xff][row % 4]; kind.bytes(256)]).collect();
        for (index, block) in stored.chunks_mut(kind.block().1).enumerate() {
            set_scales(kind, block, 100.0);
            if kind == BlockType::Q6_K {
                block[192..208].fill([0x80, 0x7f][index / 4 % 2]);
            }
        }
        for signs in [&[1.0][..], &[-1.0], &[1.0, -1.0, -1.0, 1.0, 1.0, -1.0, 1.0]] {
            let inputs: Vec<f32> = signs.iter().flat_map(|&sign| [sign; 256]).collect();
            assert_same_matmuls(kind, 256, &stored, &inputs);
        }
    }
}

#[test]
fn a_later_nan_reaches_no_earlier_query() {
    let mut random = Random(5);
    let size = 16;
    let lengths = [3, 4, 5, 6, 7, 8];
    let mut halves = |count: usize| -> Vec<f16> { (0..count).map(|_| f16::from_f32(random.signed())).collect() };
    let heads = halves(lengths.len() * size);
    let mut page = halves(2 * PAGE * size);
    page[PAGE * size + page::index(4, 0)] = f16::NAN;
    for (name, kernels) in vectorized() {
        let format = HeadFormat { size, latent: None, types: [KvType::F16; 2] };
        let page = &|_| bytemuck::cast_slice(&page);
        let queries = Queries { heads: &heads, format, lengths: &lengths, starts: &[], scale: 1.0, page };
        let mut folds = lengths.map(|_| Fold::EMPTY);
        let mut vectors = vec![0.0; heads.len()];
        kernels.attend(queries, 0..1, &mut Workspace::default(), (&mut folds, &mut vectors));
        let spoiled: Vec<bool> = vectors.chunks(size).map(|vector| vector[0].is_nan()).collect();
        assert_eq!(spoiled, lengths.map(|length| length > 4), "{name}");
    }
}

#[test]
fn halves_round_as_defined() {
    let edges = [1e9, -1e9, f32::INFINITY, 65519.0, 65520.0, -0.0, 2.98e-8, 2.99e-8];
    let head = [edges, [2049.0, 2051.0, -2049.0, 6.1e-5, 6e-6, 1e-30, 0.1, -0.3]].concat();
    let convert = |kernels: &dyn Kernels| {
        let mut out = [f16::NAN; 16];
        kernels.prepare_head(&head, None, Pairing::Halves, &[], &mut out);
        out.map(f16::to_bits)
    };
    for (name, kernels) in vectorized() {
        assert_eq!(convert(&*kernels), convert(&Scalar), "{name}");
    }
}

#[test]
fn a_profile_counts_each_kind_of_fused_op() {
    let cpu = Cpu::new(Isa::best(), 1).unwrap();
    let mut profiles = Vec::new();
    let mut take_twice =
        |program: &mut dyn outcore_ops::Program| profiles.extend([program.profile(), program.profile()]);
    probe(&[BlockType::Q4_0], 32, [2, 1, 16]).run_around(&cpu, Tier::Ram, &cut(&[3], &[1]), &mut take_twice).unwrap();
    let times = profiles.remove(2);
    let calls = |name: &str| times.iter().find(|time| time.name == name).map(|time| time.calls);
    assert_eq!([calls("attend"), calls("matmul Q4_0"), calls("glu + encode")], [Some(3), Some(15), Some(3)]);
    assert!(profiles.iter().all(Vec::is_empty));
}

#[test]
fn what_cannot_be_had_is_refused() {
    for isa in Isa::ALL {
        let refusal = Cpu::new(isa, 1).err().map(|error| error.to_string());
        let expected =
            (!Isa::available().contains(&isa)).then(|| format!("this CPU lacks {isa}\n  use {}", Isa::best()));
        assert_eq!(refusal, expected);
    }
    for threads in [0, usize::MAX] {
        assert!(Cpu::new(Isa::Scalar, threads).err().unwrap().to_string().contains("--threads"));
    }
    let cpu = Cpu::new(Isa::Scalar, 1).unwrap();
    assert!(matches!(
        cpu.allocate(SlabOwner::unique().slab(0), MemoryId::Pageable, 1 << 60),
        Err(Error::OutOfMemory { .. })
    ));
    assert!(matches!(cpu.allocate(SlabOwner::unique().slab(0), MemoryId::Pinned, 256), Err(Error::Device(_))));
}
