//! Streaming, stopping, cancelling, and bad input.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};

use outcore::{Bench, BlockType, Bytes, Error, Event, Options, Request, Sampling, Stop};

use crate::fixtures::*;

#[test]
fn streamed_text_adds_up_and_an_end_token_stops_it() {
    let model = open(&tiny("qwen3"));
    let (tokenizer, mut engine) = (model.tokenizer().unwrap(), load(&model, &Options { ubatch: Some(8), ..cpu() }));
    let (sequence, prompt) = (engine.sequence().unwrap(), long_prompt()[..20].to_vec());
    // Nearly uniform draws, which soon meet an end token and cut many characters.
    let sampling =
        |seed| Sampling { seed, temperature: 100.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::default() };
    let mut ended = Vec::new();
    for seed in 0..6 {
        let (request, mut events) = (Request { sampling: sampling(seed), ..Request::new(prompt.clone()) }, Vec::new());
        let mut listener = |event| {
            events.push(event);
            Continue(())
        };
        let answer = engine.generate(sequence, request, &mut listener).unwrap();
        let (mut chunks, mut tokens, mut streamed) = (Vec::new(), Vec::new(), String::new());
        for event in events {
            match event {
                Event::Prefill { done, total } => chunks.push((done, total)),
                Event::Token { id, text } => (tokens, streamed) = ([tokens, vec![id]].concat(), streamed + &text),
            }
        }
        assert_eq!(chunks, if seed == 0 { vec![(8, 20), (16, 20), (20, 20)] } else { vec![(20, 20)] });
        assert_eq!((&tokens, &streamed), (&answer.tokens, &answer.text));
        let end = tokens.iter().position(|&id| tokenizer.is_end(id));
        assert_eq!(streamed, tokenizer.decode(&tokens[..end.unwrap_or(tokens.len())]));
        match answer.stop {
            Stop::End => ended.push((seed, tokens.len())),
            stop => assert_eq!((stop, end, prompt.len() + tokens.len()), (Stop::ContextFull, None, 512)),
        }
    }
    let (seed, length) = ended[0];
    let endless = Request { sampling: sampling(seed), ..greedy(&prompt, length) };
    let answer = engine.generate(sequence, endless, &mut |_| Continue(())).unwrap();
    assert!(answer.stop == Stop::Length && !answer.tokens.iter().any(|&id| tokenizer.is_end(id)));
    let nothing = engine.generate(sequence, greedy(&prompt, 0), &mut |_| Continue(())).unwrap();
    assert_eq!((nothing.stop, nothing.tokens), (Stop::Length, vec![]));
}

#[test]
fn a_cancelled_prefill_is_kept() {
    let (model, prompt) = (open(&tiny("llama")), long_prompt());
    let mut engine = load(&model, &Options { ubatch: Some(50), ..cpu() });
    let expected = answer(&mut load(&model, &cpu()), greedy(&prompt, 3));
    let sequence = engine.sequence().unwrap();
    let cancelled = engine.generate(sequence, greedy(&prompt, 3), &mut |_| Break(())).unwrap();
    assert_eq!((cancelled.stop, cancelled.tokens), (Stop::Cancelled, vec![]));
    let retried = engine.generate(sequence, greedy(&prompt, 3), &mut |_| Continue(())).unwrap();
    assert_eq!((retried.cached_tokens, retried.logits_digest), (50, expected.logits_digest));
}

#[test]
fn loading_reports_progress_and_can_be_stopped() {
    let (model, mut seen) = (open(&tiny("qwen3moe")), Vec::new());
    let mut follow = |done, total| {
        seen.push((done, total));
        Continue(())
    };
    planned(&model, &cpu()).unwrap().load(&mut follow).unwrap();
    assert!(seen.is_sorted() && seen[0].0 == 0 && seen.last() == Some(&(seen[0].1, seen[0].1)));
    let stopped = planned(&model, &cpu()).unwrap().load(&mut |done, _| if done > 0 { Break(()) } else { Continue(()) });
    assert!(matches!(stopped, Err(Error::Interrupted)));
}

#[test]
fn bad_input_is_refused_before_the_load() {
    let model = open(&tiny("qwen3"));
    let setup = planned(&model, &Options { context: Some(8), ..cpu() }).unwrap();
    assert_refused(setup.check_prompt(&[]), "no tokens");
    assert_refused(setup.check_prompt(&[1; 9]), "9 tokens exceeds the available context size of 8");
    assert_refused(setup.check_prompt(&[1, 512]), "no token 512");
    let options = [
        (Options { context: Some(0), ..cpu() }, "--ctx-size"),
        (Options { context: Some(usize::MAX), ..cpu() }, "--ctx-size"),
        (Options { context: Some(1 << 24), parallel: 1024, ..cpu() }, ""),
        (Options { threads: Some(0), ..cpu() }, "--threads"),
        (Options { ubatch: Some(0), ..cpu() }, "--ubatch-size"),
        (Options { pages: Some(0), ..cpu() }, "pages"),
        (Options { parallel: 0, ..cpu() }, "--parallel"),
        (Options { ram: Some(Bytes::mib(1)), ..cpu() }, "(--ram) is 1 MiB"),
        (Options { max_allocation: Some(Bytes(1000)), ..cpu() }, "in one piece"),
    ];
    for (options, cause) in options {
        assert_refused(planned(&model, &options), cause);
    }
    let benches = [
        (Bench { pp: 0, tg: 0, ..Bench::default() }, "--pp"),
        (Bench { depth: usize::MAX, ..Bench::default() }, "--depth"),
        (Bench { step_tokens: 0, ..Bench::default() }, "--step-tokens"),
        (Bench { tokens: Some(vec![]), ..Bench::default() }, "no tokens"),
        (Bench { tokens: Some(vec![9999]), ..Bench::default() }, "no token 9999"),
        (Bench { pp: 1000, ..Bench::default() }, "--ctx-size"),
    ];
    for (bench, cause) in benches {
        assert_refused(planned_bench(&bench, &model, &Options { context: Some(700), ..cpu() }), cause);
    }
}

#[test]
fn sequences_are_limited_and_a_released_one_is_gone() {
    let mut engine = load(&open(&tiny("llama")), &cpu());
    let first = engine.sequence().unwrap();
    assert_refused(engine.sequence(), "in use");
    assert_refused(engine.finish(first), "no request");
    engine.release(first);
    assert_ne!(engine.sequence().unwrap(), first);
    assert_refused(engine.submit(first, greedy(&[1], 1)), "released");
}

#[test]
fn damaged_weights_give_an_error_and_no_text() {
    // Not the Llama: its file ends with RoPE factors, which are refused before the load.
    let files = Conversions::of(&tiny("qwen3"));
    let path = files.by_us(BlockType::F16);
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..].fill(0xff);
    fs::write(&path, bytes).unwrap();
    let mut engine = load(&open(&path), &cpu());
    let sequence = engine.sequence().unwrap();
    assert_refused(engine.generate(sequence, greedy(&[1, 2, 3], 4), &mut |_| Continue(())), "not finite");
}

#[test]
fn a_truncated_sequence_goes_on_as_a_fresh_one_would() {
    for name in ["llama", "gemma3", "qwen35"] {
        let (model, prompt) = (open(&tiny(name)), long_prompt());
        let (mut engine, mut fresh) = (load(&model, &Options { parallel: 2, ..cpu() }), load(&model, &cpu()));
        let prefix = engine.prefix(None, &prompt[..20]).unwrap();
        for budget in [None, Some(150)] {
            let id = engine.sequence_with(Some(prefix), budget).unwrap();
            for length in [153, 150, 97, 32, 20] {
                engine.generate(id, greedy(&prompt, 3), &mut |_| Continue(())).unwrap();
                engine.truncate(id, length).unwrap();
                let kept = [engine.tokens(id).unwrap(), &[7]].concat();
                let expected = answer(&mut fresh, greedy(&kept, 2)).logits_digest;
                assert_eq!((kept.len() - 1, go_on(&mut engine, id, &[7], 2).logits_digest), (length, expected));
            }
            assert!(engine.truncate(id, 24).is_err() && engine.truncate(id, 19).is_ok() == budget.is_none());
            engine.release(id);
        }
    }
}
