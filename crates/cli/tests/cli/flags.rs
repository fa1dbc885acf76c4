//! Each flag reaches the engine, and each documented field of the JSON is there.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

const TEXT: &str = "one two three one two three one two three one two";

/// `flags` has no value with a space, and `files` come after them.
fn ask(command: &str, model: &str, flags: &str, files: &[&str]) -> Value {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("text"), TEXT.repeat(8)).unwrap();
    let mut command = outcore(folder.path(), &[command, model, "--json", "--device", "cpu"]);
    json(with_input(command.args(flags.split_whitespace()).args(files), ""))
}

fn run(model: &str, flags: &str, files: &[&str]) -> Value {
    ask("run", model, &format!("--raw -n 12 --seed 1 --ignore-eos {flags}"), &[files, &["-p", TEXT]].concat())
}

#[track_caller]
fn assert_positive(answer: &Value, places: &[&str]) {
    for place in places {
        assert!(answer.pointer(place).and_then(Value::as_f64).is_some_and(|it| it > 0.0), "{place} of {answer}");
    }
}

#[test]
fn drafters_draft_and_change_no_bit() {
    let plain = run(qwen3(), "--draft off", &[]);
    assert_eq!(plain["speculation"], serde_json::json!({"drafted": 0, "accepted": 0, "passes": 11, "computed": 11}));
    assert_positive(&plain, &["/peak_bytes/ram"]);
    let itself = run(qwen3(), "--draft-min 3 --draft-max 3 --model-draft", &[qwen3()]);
    assert_positive(&itself, &["/speculation/drafted", "/speculation/accepted"]);
    assert_eq!((&itself["speculation"]["passes"], &itself["logits_digest"]), (&3.into(), &plain["logits_digest"]));
    for draft in ["auto", "ngram"] {
        assert_eq!(run(qwen3(), &format!("--draft {draft}"), &[])["logits_digest"], plain["logits_digest"]);
    }
    let folder = TempDir::new().unwrap();
    assert_fails(&mut outcore(folder.path(), &["plan", qwen3(), "--draft", "mtp"]), 1, "no multi-token block");
}

#[test]
fn a_models_own_block_and_its_small_copy_draft() {
    for (model, draft) in [(tiny("qwen35"), "mtp"), (tiny("llama"), "self")] {
        let drafted = run(&model, &format!("--draft-min 2 --draft {draft}"), &[]);
        assert_positive(&drafted, &["/speculation/drafted"]);
        assert_eq!(drafted["logits_digest"], run(&model, "--draft off", &[])["logits_digest"]);
    }
}

#[test]
fn context_goes_to_the_users_cache_folder_and_rm_ignores_the_configured_model() {
    let home = TempDir::new().unwrap();
    let run = |args: &[&str]| {
        let mut command = outcore(home.path(), args);
        command.env("HOME", home.path()).env("XDG_CACHE_HOME", "relative");
        command
    };
    json(with_input(&mut run(&["run", qwen3(), "--json", "-n", "1", "-p", &TEXT.repeat(4)]), ""));
    assert!(home.path().join(".cache/outcore/context-1/usage").exists());
    fs::write(home.path().join("config"), "model = 'owner/repo'").unwrap();
    assert_fails(&mut run(&["rm", "--config", "config"]), 2, "<MODEL>");
}

#[test]
fn adapters_cache_types_and_sampling_each_change_the_answer() {
    let (model, adapter) = (tiny("llama"), tiny("llama-lora-a"));
    let plain = run(&model, "", &[]);
    assert_eq!(run(&model, "--numerics portable", &[])["tokens"].as_array().unwrap().len(), 12);
    assert_ne!(run(&model, "--lora", &[&adapter])["top_logprobs"][0], plain["top_logprobs"][0]);
    for flag in ["--cache-type-k q4_0", "--cache-type-v q4_0"] {
        assert_ne!(run(qwen3(), flag, &[])["top_logprobs"][0], run(qwen3(), "", &[])["top_logprobs"][0], "{flag}");
    }
    let greedy = run(&model, "--temp 0", &[])["tokens"].take();
    assert_ne!(plain["tokens"], greedy);
    for flag in ["--top-k 1", "--top-p 0.0001", "--min-p 1"] {
        assert_eq!(run(&model, flag, &[])["tokens"], greedy, "{flag}");
    }
    for flag in ["--repeat-penalty 0.1", "--presence-penalty -2", "--frequency-penalty -2"] {
        assert_ne!(run(&model, &format!("--temp 0 {flag}"), &[])["tokens"], greedy, "{flag}");
    }
    assert_eq!(run(&model, "--cpu-isa scalar", &[])["logits_digest"], plain["logits_digest"]);
}

#[test]
fn perplexity_scores_a_text_and_compares_with_a_base() {
    let score = |flags, files| ask("perplexity", qwen3(), &format!("-f text -c 32 {flags}"), files);
    let (alone, rounded) = (score("", &[]), score("--cache-type-k q4_0 --base", &[qwen3()]));
    assert_positive(&rounded, &["/tokens", "/perplexity", "/kl_divergence", "/same_top"]);
    assert_eq!(rounded["base_perplexity"], alone["perplexity"]);
}

#[test]
fn plan_gives_the_least_ram_that_runs() {
    let plan = ask("plan", qwen3(), "-c 512", &[]);
    assert_positive(&plan, &["/bytes/ram", "/minimum_bytes/ram", "/decode_tok_s"]);
    assert!(plan["bytes"]["vram"] == 0 && plan["bytes"]["disk"].is_u64() && plan["bottleneck"].is_string(), "{plan}");
    assert!(plan["accounts"].to_string().contains("weights"), "{plan}");
    let least = plan["minimum_bytes"]["ram"].as_u64().unwrap();
    assert!(run(qwen3(), &format!("-c 512 --ram {least}"), &[])["peak_bytes"]["ram"].as_u64().unwrap() <= least);
    let (folder, less) = (TempDir::new().unwrap(), (least / 2).to_string());
    assert_fails(
        &mut outcore(folder.path(), &["plan", qwen3(), "--device", "cpu", "-c", "512", "--ram", &less]),
        1,
        "at least",
    );
}

#[test]
fn bench_takes_wide_steps_and_shared_sequences() {
    let bench = |flags| ask("bench", &tiny("qwen3moe"), &format!("--pp 16 --warm 1 --tg 4 {flags}"), &[]);
    let plain = bench("");
    assert_positive(&plain, &["/peak_bytes/ram", "/bytes_per_token/cpu"]);
    assert!(["vram", "link", "disk"].iter().all(|path| plain["bytes_per_token"][path] == 0), "{plain}");
    assert!(plain.get("expert_hit_rate").is_some());
    let digests =
        ["--step-tokens 3", "--parallel 2", "--parallel 2 --shared"].map(|it| bench(it)["logits_digest"].take());
    assert!(digests.iter().all(|it| *it != plain["logits_digest"]) && digests[1] != digests[2]);
}
