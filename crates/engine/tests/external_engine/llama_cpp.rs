//! llama.cpp runs what we write, and we run what it writes.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};

use outcore::{BlockType, KvType, Model, Options, Perplexity, QUANTIZE_TYPES, Request};
use outcore_formats::ModelFile;
use tempfile::TempDir;

use crate::fixtures::*;

const TEXTS: [&str; 3] = [
    "The harbour wakes before the town does",
    "Visitors ask why the clock on the customs house runs nine minutes fast. It was set so in a",
    "At 5:30 the first boats are already past the",
];

/// llama.cpp's ids for a text, and its logits after them.
fn theirs(path: &Path, text: &str) -> (Vec<u32>, Vec<f32>) {
    let out = TempDir::new().unwrap();
    let flags =
        ["--device", "none", "--threads", "1", "--ctx-size", "256", "--save-logits", "--prompt", text, "--model"];
    run(llama_cpp("llama-debug").args(flags).arg(path).arg("--logits-output-dir").arg(out.path()));
    let stem = path.file_stem().unwrap().display();
    let read = |end: &str| fs::read(out.path().join(format!("llamacpp-{stem}{end}"))).unwrap();
    (bytemuck::pod_collect_to_vec(&read("-tokens.bin")), bytemuck::pod_collect_to_vec(&read(".bin")))
}

/// llama.cpp's own decoding of a file, as F32. It runs that without rounding activations, whereas beside K types it
/// rounds them in blocks of 256, coarsely enough to change most texts' experts.
fn decoded(path: &Path) -> PathBuf {
    let out = path.with_extension("f32.gguf");
    run(llama_cpp("llama-quantize").arg("--allow-requantize").args([path, &out]).arg("F32"));
    out
}

/// How far our logits with `path` are from llama.cpp's with `reference`, as a share of their spread. Rounded
/// activations can send a token to another expert, so this is the middle figure of three texts.
fn distance(path: &Path, reference: &Path) -> f32 {
    let model = open(path);
    let mut engine = load(&model, &cpu());
    let mut distances = TEXTS.map(|text| {
        let (prompt, logits) = theirs(reference, text);
        assert_eq!(model.tokenizer().unwrap().encode_prompt(text).unwrap(), prompt);
        let ours =
            answer(&mut engine, Request { top_logprobs: usize::MAX, ..greedy(&prompt, 1) }).top_logprobs.concat();
        assert_eq!(ours.len(), logits.len());
        spread(&ours.iter().map(|&(id, logprob)| logprob - logits[id as usize]).collect::<Vec<_>>()) / spread(&logits)
    });
    distances.sort_by(f32::total_cmp);
    println!("{}: {distances:?}", path.file_name().unwrap().display());
    distances[1]
}

fn spread(values: &[f32]) -> f32 {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.iter().map(|value| (value - mean).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn it_runs_what_we_write() {
    for name in TINY {
        let files = Conversions::of(&tiny(name));
        for kind in QUANTIZE_TYPES {
            let path = files.by_us(kind);
            assert!(distance(&path, &path) < if kind.is_quantized() { 0.08 } else { 0.01 }, "{name}, {kind}");
        }
    }
}

#[test]
fn we_run_what_it_writes() {
    for name in TINY {
        let files = Conversions::of(&tiny(name));
        for kind in ["Q4_0", "Q5_0", "Q8_0", "Q4_K_M", "Q6_K", "BF16"] {
            let path = files.by_llama_cpp(kind);
            assert!(distance(&path, &decoded(&path)) < if kind == "BF16" { 0.01 } else { 0.04 }, "{name}, {kind}");
        }
    }
}

#[test]
fn we_run_its_mixes_of_other_types() {
    let files = Conversions::of(&tiny("qwen3"));
    for kind in ["Q4_1", "Q5_1", "Q2_K", "Q5_K_M", "IQ3_S", "IQ4_NL", "IQ4_XS"] {
        let path = files.by_llama_cpp(kind);
        assert!(distance(&path, &decoded(&path)) < 0.04, "{kind}");
    }
}

#[test]
fn our_k_types_are_as_close_to_the_weights_as_its_own() {
    let files = Conversions::of(&tiny("qwen3"));
    let weights = |path: &Path, kind| {
        let file = ModelFile::open(path).unwrap();
        let tensor = file.tensor("blk.1.ffn_up.weight").unwrap();
        assert_eq!(tensor.kind, kind);
        let mut values = vec![0.0; tensor.rows * tensor.columns];
        file.read_f32(tensor, 0..tensor.rows, &mut values).unwrap();
        values
    };
    let exact = weights(&files.by_us(BlockType::F16), BlockType::F16);
    for (kind, name) in [(BlockType::Q4_K, "Q4_K_S"), (BlockType::Q6_K, "Q6_K")] {
        let [ours, theirs] = [files.by_us(kind), files.by_llama_cpp(name)]
            .map(|path| spread(&weights(&path, kind).iter().zip(&exact).map(|(a, b)| a - b).collect::<Vec<_>>()));
        assert!(ours < 1.01 * theirs, "{kind}: {ours} against {theirs}");
    }
}

#[test]
fn both_ways_hold_for_a_real_model() {
    let files = Conversions::of(&real(SMOLLM2));
    for path in [files.by_us(BlockType::Q4_0), files.by_llama_cpp("Q4_K_M")] {
        assert!(distance(&path, &path) < 0.08, "{path:?}");
    }
}

#[test]
fn perplexity_and_divergence_are_its_own_and_quantized_history_stays_close() {
    let (files, text) = (Conversions::of(&real(SMOLLM2)), in_repository("LICENSE"));
    let text = [fs::read_to_string(text).unwrap(), TEXTS.join(".\n")].concat().repeat(4);
    let [base, rough] = [BlockType::F16, BlockType::Q4_0].map(|kind| files.by_us(kind));
    let ours = |path: &Path, context, [cache_type_k, cache_type_v]: [KvType; 2]| {
        let options = Options { context: Some(context), cache_type_k, cache_type_v, ..cpu() };
        let job = Perplexity::new(&open(path), Some(&open(&base)), &options, &text, 512 / context).unwrap();
        let report = job.run(&mut |_, _| Continue(()), &mut |_, _| Continue(())).unwrap();
        (report.perplexity, report.base.unwrap())
    };
    let [file, logits] = ["text", "logits"].map(|name| files.folder.path().join(name));
    fs::write(&file, &text).unwrap();
    let theirs = |path: &Path, more: &[&str], label: &str| -> f64 {
        let mut command = llama_cpp("llama-perplexity");
        command.args(["--device", "none", "-c", "128", "--chunks", "4", "-m"]).arg(path).arg("-f").arg(&file);
        let output = run(command.arg("--kl-divergence-base").arg(&logits).args(more));
        output.split_once(label).expect(&output).1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let (perplexity, divergence) =
        (theirs(&base, &[], "Final estimate: PPL ="), theirs(&rough, &["--kl-divergence"], "Mean    KLD:"));
    let (_, found) = ours(&rough, 128, [KvType::F16; 2]);
    assert!((found.perplexity / perplexity - 1.0).abs() < 0.005, "{found:?} against {perplexity}");
    assert!((found.kl_divergence / divergence - 1.0).abs() < 0.05, "{found:?} against {divergence}");

    for (kind, bounds) in [(KvType::F16, 0.0..=0.0), (KvType::Q8_0, 1e-7..=0.005), (KvType::Q4_0, 1e-4..=0.5)] {
        let found = ours(&base, 512, [kind; 2]).1;
        assert!(bounds.contains(&found.kl_divergence), "{kind}: {found:?}");
    }
}

#[test]
fn three_shards_give_the_bits_of_one_file_and_a_bad_one_is_named() {
    let files = Conversions::of(&tiny("qwen3moe"));
    let (whole, prefix) = (files.by_us(BlockType::Q8_0), files.folder.path().join("part"));
    let tensors = ModelFile::open(&whole).unwrap().tensors().len();
    run(llama_cpp("llama-gguf-split")
        .arg("--split-max-tensors")
        .arg(tensors.div_ceil(3).to_string())
        .args([&whole, &prefix]));
    let [first, second] = [1, 2].map(|shard| files.folder.path().join(format!("part-0000{shard}-of-00003.gguf")));
    let digest = |path| answer(&mut load(&open(path), &cpu()), greedy(&tiny_prompt("qwen3moe"), 4)).logits_digest;
    assert_eq!(digest(&first), digest(&whole));

    let error = || Model::open(&first).err().unwrap().to_string();
    let bytes = fs::read(&second).unwrap();
    fs::write(&second, &bytes[..bytes.len() / 2]).unwrap();
    assert!(error().contains("part-00002-of-00003.gguf") && error().contains("cut short"), "{}", error());
    fs::remove_file(&second).unwrap();
    assert!(error().contains("part-00002-of-00003.gguf") && error().contains("missing"), "{}", error());
}
