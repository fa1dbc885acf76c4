//! Models, devices and short ways to run them.

use std::cell::RefCell;
use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use outcore::{
    Account, Bench, BlockType, Bytes, Device, DeviceKind, Draft, Engine, Features, Generation, Model, Notice, Options,
    Plan, Rates, Request, Rig, Sampling, SequenceId, Setup, Tier,
};
use serde_json::Value;
use tempfile::TempDir;

pub const SMOLLM2: &str = "smollm2-135m";
pub const GRANITE: &str = "granite-1b-a400m";
pub const TINY: [&str; 4] = ["llama", "qwen3", "qwen3moe", "granitemoe"];
/// Tiny models of the families that need more than Llama's operations, or its tokenizer.
pub const FAMILIES: [&str; 9] =
    ["qwen2", "internlm2", "mistral", "gemma3", "gemma4", "gemma4moe", "gpt-oss", "qwen35", "qwen35moe"];

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).expect("tools/test makes the models")).unwrap()
}

pub fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

pub fn tiny(name: &str) -> PathBuf {
    in_repository("target/test-data/tiny").join(name)
}

/// What transformers computes with a tiny model.
pub fn tiny_reference(name: &str) -> Value {
    read_json(&tiny(name).join("expected.json"))
}

/// 150 ids, which cross a segment of attention.
pub fn tiny_prompt(name: &str) -> Vec<u32> {
    ids(&tiny_reference(name)["prompt_tokens"])
}

/// Ids that every model here has. Those of one seed start alike, whatever their count.
pub fn seeded(seed: u64, count: usize) -> Vec<u32> {
    let mut random = outcore_ops::Random(seed);
    (0..count).map(|_| random.below(490) as u32).collect()
}

pub fn reference(name: &str) -> Value {
    read_json(&in_repository(&format!("tests/reference/{name}.json")))
}

/// A real model's folder in the Hugging Face cache.
pub fn real(name: &str) -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap().join(".cache"));
    let hub = variable("HF_HUB_CACHE").unwrap_or(variable("HF_HOME").unwrap_or(caches.join("huggingface")).join("hub"));
    let repository = hub.join(format!("models--{}", reference(name)["model"].as_str().unwrap().replace('/', "--")));
    let commit = fs::read_to_string(repository.join("refs/main")).expect("tools/test downloads the models");
    repository.join("snapshots").join(commit)
}

pub fn open(path: &Path) -> Model {
    Model::open(path).unwrap()
}

/// The link and the CPU add up, and hand-overs are free, so that even a tiny model is shared between them.
pub const SERVER: Rates = Rates {
    vram: Some(3e12),
    link: Some(45e9),
    cpu: Some(50e9),
    together: Some([40e9, 45e9]),
    disk: Some(1e9),
    op_seconds: 4e-6,
    handover_seconds: 0.0,
};

/// What some accounts of a tier hold.
pub fn held(plan: &Plan, tier: Tier, accounts: &[Account]) -> Bytes {
    let entries = plan.accounts.iter().filter(|entry| entry.tier == tier && accounts.contains(&entry.account));
    entries.map(|entry| entry.bytes).sum()
}

/// Tests on lavapipe start from these too. Integer matrix units change no bit, and take it longest to compile.
pub fn cpu() -> Options {
    let gpu_features = Features { integer_matrices: false, ..Features::ALL };
    Options { device: Device::Cpu, gpu_features, draft: Draft::Off, ..Options::default() }
}

/// What a test's machine is taken to be, until that test says otherwise.
pub fn usual_rig() -> Rig {
    Rig { rates: Some(SERVER), skip_self_check: true, skip_rehearsal: true, tamper: None }
}

thread_local! {
    static RIG: RefCell<Rig> = RefCell::new(usual_rig());
}

/// Gives this rig to the setups that the calling test makes from now on.
pub fn use_rig(rig: Rig) {
    RIG.set(rig);
}

pub fn use_rates(rates: Rates) {
    use_rig(Rig { rates: Some(rates), ..usual_rig() });
}

pub fn rigged(setup: Setup) -> Setup {
    setup.rigged(RIG.with_borrow(Rig::clone))
}

pub fn planned(model: &Model, options: &Options) -> Result<Setup, outcore::Error> {
    Setup::new(model, options).map(rigged)
}

pub fn planned_bench(bench: &Bench, model: &Model, options: &Options) -> Result<Setup, outcore::Error> {
    bench.setup(model, options).map(rigged)
}

pub fn on_disk(folder: &Path) -> Options {
    Options { cache_dir: Some(folder.into()), disk: Some(Bytes::mib(256)), ..cpu() }
}

pub fn lavapipe() -> Options {
    let devices = outcore_vulkan::devices().expect("tools/test sets up lavapipe");
    let software = devices.iter().find(|device| device.kind == DeviceKind::Software).expect("lavapipe is installed");
    Options { device: Device::Vulkan(software.index), ..cpu() }
}

/// A benchmark that is run for its bits alone.
pub fn untimed() -> Bench {
    Bench { warm: 0, ..Bench::default() }
}

/// Loads a model, whose self-check, if it has one, must pass with every feature that was allowed.
pub fn load(model: &Model, options: &Options) -> Engine {
    let mut setup = planned(model, options).unwrap();
    setup.take_notices();
    let mut engine = setup.load(&mut |_, _| Continue(())).unwrap();
    let notices = engine.take_notices();
    assert!(notices.iter().all(|it| matches!(it, Notice::OnDisk(_) | Notice::FasterNumerics { .. })), "{notices:?}");
    engine
}

/// Loads a model, and leaves it whatever notices that gives.
pub fn load_noting(model: &Model, options: &Options) -> Engine {
    planned(model, options).unwrap().load(&mut |_, _| Continue(())).unwrap()
}

pub fn greedy(prompt: &[u32], tokens: usize) -> Request {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    Request { max_tokens: Some(tokens), sampling, ignore_eos: true, ..Request::new(prompt.to_vec()) }
}

/// The answer on a fresh sequence.
pub fn answer(engine: &mut Engine, request: Request) -> Generation {
    let sequence = engine.sequence().unwrap();
    let answer = engine.generate(sequence, request, &mut |_| Continue(())).unwrap();
    engine.release(sequence);
    answer
}

pub fn go_on(engine: &mut Engine, id: SequenceId, more: &[u32], tokens: usize) -> Generation {
    let prompt = [engine.tokens(id).unwrap(), more].concat();
    engine.generate(id, greedy(&prompt, tokens), &mut |_| Continue(())).unwrap()
}

pub fn run_all(engine: &mut Engine, ids: &[SequenceId]) -> Vec<Generation> {
    while ids.iter().any(|&id| engine.is_running(id)) {
        engine.step().unwrap();
    }
    ids.iter().map(|&id| engine.finish(id).unwrap()).collect()
}

/// Follows a reference's tokens. At each, ours must be the same unless its best two are within `tolerance`, and
/// the logprob of its best token must be within `tolerance`. Returns the largest such difference.
pub fn follow(
    engine: &mut Engine,
    adapter: Option<usize>,
    mut prompt: Vec<u32>,
    tokens: &Value,
    top_logprobs: &Value,
    tolerance: f32,
) -> f32 {
    let expected: Vec<Vec<(u32, f32)>> = serde_json::from_value(top_logprobs.clone()).unwrap();
    let (sequence, mut worst) = (engine.sequence().unwrap(), 0.0_f32);
    engine.set_adapter(sequence, adapter).unwrap();
    assert!(expected.len() >= 16 && expected.len() == ids(tokens).len());
    for (step, (token, expected)) in ids(tokens).into_iter().zip(expected).enumerate() {
        let request = Request { top_logprobs: 5, ignore_eos: false, ..greedy(&prompt, 1) };
        let found = engine.generate(sequence, request, &mut |_| Continue(())).unwrap();
        let context = format!("step {step}: {:?} for {expected:?}", found.top_logprobs[0]);
        assert!(found.tokens == [token] || expected[0].1 - expected[1].1 < tolerance, "{context}");
        let &(_, logprob) = found.top_logprobs[0].iter().find(|(id, _)| *id == token).expect(&context);
        assert!((logprob - expected[0].1).abs() < tolerance, "{context}");
        worst = worst.max((logprob - expected[0].1).abs());
        prompt.push(token);
    }
    engine.release(sequence);
    worst
}

pub fn llama_cpp(program: &str) -> Command {
    Command::new(Path::new(&env::var_os("OUTCORE_TEST_LLAMA_BIN").expect("tools/test sets this")).join(program))
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

/// GGUF files made from one model.
pub struct Conversions {
    source: Model,
    pub folder: TempDir,
}

impl Conversions {
    pub fn of(path: &Path) -> Self {
        Self { source: open(path), folder: TempDir::new().unwrap() }
    }

    pub fn by_us(&self, kind: BlockType) -> PathBuf {
        let path = self.folder.path().join(format!("ours-{kind}.gguf"));
        if !path.exists() {
            self.source.quantize(kind, &path, &mut |_, _| Continue(())).unwrap();
        }
        path
    }

    pub fn by_llama_cpp(&self, kind: &str) -> PathBuf {
        let path = self.folder.path().join(format!("theirs-{kind}.gguf"));
        run(llama_cpp("llama-quantize").args([&self.by_us(BlockType::F16), &path]).arg(kind));
        path
    }
}
