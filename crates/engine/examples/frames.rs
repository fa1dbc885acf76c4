//! Times the calls of an answer that runs one layer at a time, and then loads and drops the model twenty times.
//!
//!     cargo run --release --example frames -- MODEL

use std::ops::ControlFlow::Continue;
use std::time::Instant;

use outcore::{Bytes, Draft, Engine, Model, Options, Request, Setup, StepState, Stepper};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PROMPT: u32 = 1024;
const ANSWER: usize = 200;
const LOADS: usize = 20;

fn load(model: &Model, options: &Options) -> Outcome<Engine> {
    Ok(Setup::new(model, options)?.load(&mut |_, _| Continue(()))?)
}

/// Returns the answer's digest.
fn answer(stepper: &mut Stepper, first: u32, layers: usize) -> Outcome<String> {
    let (id, prompt) = (stepper.engine()?.sequence()?, (first..first + PROMPT).map(|id| id % 400).collect());
    stepper.engine()?.submit(id, Request { max_tokens: Some(ANSWER), ignore_eos: true, ..Request::new(prompt) })?;
    let mut times = [Vec::new(), Vec::new()];
    while stepper.engine()?.is_running(id) {
        let (phase, mut done) = (usize::from(!stepper.engine()?.answer(id)?.tokens.is_empty()), false);
        while !done {
            let started = Instant::now();
            done = matches!(stepper.run(layers)?, StepState::Done(_));
            times[phase].push(started.elapsed());
        }
    }
    for (phase, mut times) in ["prompt", "answer"].into_iter().zip(times) {
        times.sort();
        let [median, most, longest] = [500, 999, 1000].map(|share| times[(times.len() - 1) * share / 1000]);
        println!(
            "  {phase}: {} calls, median {median:.2?}, 99.9% within {most:.2?}, longest {longest:.2?}",
            times.len()
        );
    }
    let digest = stepper.engine()?.finish(id)?.logits_digest;
    stepper.engine()?.release(id);
    Ok(digest)
}

fn main() -> Outcome<()> {
    let model = Model::open(std::env::args().nth(1).ok_or("give a model")?.as_ref())?;
    let options = Options { context: Some(2048), ubatch: Some(64), draft: Draft::Off, ..Options::default() };
    let mut stepper = Stepper::new(load(&model, &options)?);
    println!("A layer a call, while kernels are compiled:");
    let sliced = answer(&mut stepper, 0, 1)?;
    println!("A layer a call:");
    answer(&mut stepper, 1, 1)?;
    drop(stepper);
    println!("A step a call:");
    let whole = answer(&mut Stepper::new(load(&model, &options)?), 0, Stepper::ALL)?;
    println!("The bits are {}.", if whole == sliced { "the same" } else { "DIFFERENT" });

    for loads in 0..=LOADS {
        if loads % 10 == 0 {
            let status = std::fs::read_to_string("/proc/self/status")?;
            let mut words = status.split_whitespace().skip_while(|&word| word != "VmRSS:");
            let kibibytes: u64 = words.nth(1).unwrap_or("").parse()?;
            let free =
                Setup::new(&model, &Options { headroom: Some(Bytes::ZERO), ..options.clone() })?.plan().budgets.vram;
            println!(
                "After {loads} more loads: {} resident, and {} MiB of VRAM free",
                Bytes(kibibytes << 10),
                free.0 >> 20
            );
        }
        if loads < LOADS {
            load(&model, &options)?;
        }
    }
    Ok(())
}
