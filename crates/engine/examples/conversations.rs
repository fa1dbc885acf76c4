//! Runs eight long conversations at once. It checks that each has its lone bits, and times the gaps between their
//! tokens while the last one's prompt is read.
//!
//! `cargo run --release --example conversations -- MODEL VRAM TOKENS`

use std::collections::BTreeMap;
use std::error::Error;
use std::ops::ControlFlow::Continue;
use std::time::{Duration, Instant};

use outcore::{Engine, Event, Model, Options, Request, Setup};
use outcore_ops::Random;

const CONVERSATIONS: usize = 8;
/// The tokens of each answer that are compared, and the most that one has.
const COMPARED: usize = 6;
const LONGEST: usize = 256;

fn main() -> Result<(), Box<dyn Error>> {
    let [model, vram, tokens] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model, a VRAM budget, and the tokens in a prompt".into());
    };
    let (model, tokens): (_, usize) = (Model::open(model.as_ref())?, tokens.parse()?);
    let (vram, context, expected_tokens) = (Some(vram.parse()?), Some(tokens + LONGEST), CONVERSATIONS * tokens);
    let options = Options { vram, context, expected_tokens, parallel: CONVERSATIONS, ..Options::default() };
    let load = || Setup::new(&model, &options)?.load(&mut |_, _| Continue(()));
    let request = |index: usize, most: usize| {
        let mut random = Random(index as u64);
        let prompt = (0..tokens).map(|_| random.below(256) as u32).collect();
        Request { max_tokens: Some(most), ignore_eos: true, top_logprobs: 20, ..Request::new(prompt) }
    };

    let alone = |engine: &mut Engine, index: usize| {
        let id = engine.sequence()?;
        Ok::<_, outcore::Error>((id, engine.generate(id, request(index, COMPARED), &mut |_| Continue(()))?))
    };

    // The last is answered by another engine, so that this one has yet to read its prompt.
    let last = alone(&mut load()?, CONVERSATIONS - 1)?.1;
    let mut engine = load()?;
    let mut lone = (0..CONVERSATIONS - 1).map(|index| alone(&mut engine, index)).collect::<Result<Vec<_>, _>>()?;
    println!("Each has been answered alone. Now the last prompt is read while the others decode.");
    let reader = engine.sequence()?;
    lone.push((reader, last));
    for (index, &(id, _)) in lone.iter().enumerate() {
        engine.submit(id, request(index, if id == reader { COMPARED } else { LONGEST }))?;
    }

    let (mut last_token, mut longest_gap) = (BTreeMap::new(), Duration::ZERO);
    while engine.is_running(reader) {
        for (id, _) in engine.step()?.into_iter().filter(|(_, event)| matches!(event, Event::Token { .. })) {
            let before = last_token.insert(id, Instant::now());
            longest_gap = longest_gap.max(before.map_or(Duration::ZERO, |before| before.elapsed()));
        }
    }
    for (id, expected) in lone {
        let found = engine.finish(id)?;
        if found.top_logprobs[..COMPARED] != expected.top_logprobs {
            return Err("a conversation has other bits than it has alone".into());
        } else if id == reader {
            println!(
                "The last prompt took {:.1?}, and decoding then took {:.2?} a step.",
                found.prefill_time,
                found.decode_time / (COMPARED as u32 - 1)
            );
        }
    }
    println!("Each has its lone bits. The longest gap between one's tokens was {longest_gap:.2?}.");
    println!("It ran on {}, in {} of VRAM.", engine.device(), engine.peak_bytes().vram);
    Ok(())
}
