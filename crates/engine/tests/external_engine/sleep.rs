//! Giving memory back, and taking it again.

use outcore::{Account, Bytes, Engine, Error, Model, Notice, Numerics, Options, Tier};

use crate::fixtures::*;

fn weights_in_ram(engine: &mut Engine) -> Bytes {
    let accounts = engine.statistics().accounts.into_iter();
    accounts.filter(|it| it.tier == Tier::Ram && it.account == Account::Weights).map(|it| it.bytes).sum()
}

fn on_card(vram: Bytes) -> Options {
    Options { vram: Some(vram), context: Some(128), ubatch: Some(32), numerics: Numerics::Portable, ..lavapipe() }
}

/// Sleeps in the middle of an answer and again between two turns, and calls `asleep` each time.
fn assert_same_bits(model: &Model, options: &Options, mut asleep: impl FnMut(&mut Engine)) {
    let (prompt, mut engine) = (seeded(1, 40), load(model, &cpu()));
    let sequence = engine.sequence().unwrap();
    let expected = [&prompt[..], &[5, 6]].map(|more| go_on(&mut engine, sequence, more, 4).logits_digest);

    let mut engine = load(model, options);
    let sequence = engine.sequence().unwrap();
    engine.submit(sequence, greedy(&prompt, 4)).unwrap();
    (0..3).for_each(|_| drop(engine.step().unwrap()));
    let mut sleep = |engine: &mut Engine| {
        engine.sleep().unwrap();
        assert!(engine.is_asleep() && engine.statistics().bytes.vram == Bytes::ZERO);
        assert!(engine.statistics().bytes.ram <= engine.plan().budgets.ram);
        asleep(engine);
    };
    sleep(&mut engine);
    let first = run_all(&mut engine, &[sequence]).remove(0);
    engine.release(sequence);
    sleep(&mut engine);
    let second = answer(&mut engine, greedy(&[&prompt[..], &first.tokens, &[5, 6]].concat(), 4));
    assert!(second.cached_tokens >= 32 && !engine.is_asleep(), "{second:?}");
    assert_eq!([first.logits_digest, second.logits_digest], expected);
}

#[test]
fn with_room_in_ram_the_weights_wait_there() {
    let asleep = |engine: &mut Engine| {
        assert!(weights_in_ram(engine) >= engine.plan().layout.arena.slab_bytes(Tier::Vram));
    };
    assert_same_bits(&open(&tiny("qwen35moe")), &on_card(Bytes::mib(64)), asleep);
}

#[test]
fn without_room_or_on_the_cpu_they_are_read_again() {
    let (model, roomy) = (open(&tiny("qwen3")), on_card(Bytes::mib(64)));
    let ram = Some(planned(&model, &roomy).unwrap().plan().bytes.ram + Bytes(256 << 10));
    for options in [Options { ram, ..roomy }, cpu()] {
        assert_same_bits(&model, &options, |engine| assert_eq!(weights_in_ram(engine), Bytes::ZERO));
    }
}

#[test]
fn it_plans_again_with_the_vram_that_is_left_and_when_that_comes_back() {
    let (model, mut sleeps) = (open(&tiny("qwen3moe")), 0);
    assert_same_bits(&model, &on_card(Bytes::mib(64)), |engine| {
        assert!(matches!(engine.wake(Some(Bytes(1000))), Err(Error::Plan(_))) && engine.is_asleep());
        sleeps += 1;
        let vram = if sleeps == 1 { Bytes(engine.plan().bytes.vram.0 / 2) } else { Bytes::mib(64) };
        engine.wake(Some(vram)).unwrap();
        assert!(engine.take_notices().contains(&Notice::WokeWith { vram }));
        assert!(engine.statistics().bytes.vram <= vram);
        assert_eq!(engine.plan().outside_vram > Bytes::ZERO, sleeps == 1);
        assert_eq!(engine.statistics().expert_hit_rate.is_some(), sleeps == 2);
    });
}
