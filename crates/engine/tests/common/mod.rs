//! What both sets of tests share: options for the CPU, and short ways to run a model.

// Each set uses only some of it.
#![allow(dead_code)]

pub mod drafts;
pub mod grammars;
pub mod model_files;
pub mod reuse;
pub mod runtimes;
pub mod saved;

use std::cell::RefCell;
use std::ops::ControlFlow::Continue;
use std::path::{Path, PathBuf};
use std::process::Command;

use outcore::{
    Account, Bench, BlockType, Bytes, Device, Draft, Engine, Features, Generation, Model, Notice, Options, Plan, Rates,
    Request, Rig, Sampling, SequenceId, Setup, Tier,
};
use tempfile::TempDir;

/// Ids that every model here has. Those of one seed start alike, whatever their count.
pub fn seeded(seed: u64, count: usize) -> Vec<u32> {
    let mut random = outcore_ops::Random(seed);
    (0..count).map(|_| random.below(490) as u32).collect()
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
    Rig { rates: Some(SERVER), skip_self_check: true, skip_rehearsal: true, ..Rig::default() }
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
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, outcore::Error>, cause: &str) {
    let message = result.err().expect("this should fail").to_string();
    let (first, way_out) = message.split_once("\n  ").unwrap_or_else(|| panic!("no way out: {message}"));
    assert!(first.contains(cause) && !way_out.is_empty(), "{message}");
}
