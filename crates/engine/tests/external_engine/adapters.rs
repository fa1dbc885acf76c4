//! LoRA adapters, against PEFT.

use std::path::PathBuf;

use outcore::{Engine, Error, Numerics, Options, Restored, SequenceId, StateError};

use crate::fixtures::*;

fn with(adapters: &[PathBuf], device: Options) -> Options {
    Options { adapters: adapters.into(), parallel: 4, ..device }
}

fn start(engine: &mut Engine, adapter: Option<usize>) -> SequenceId {
    let id = engine.sequence().unwrap();
    engine.set_adapter(id, adapter).unwrap();
    id
}

#[test]
fn adapters_match_peft_from_folders_and_from_gguf() {
    let cases =
        [("llama", "llama-lora-a"), ("llama", "llama-lora-b"), ("llama", "llama-lora-c"), ("qwen35", "qwen35-lora")];
    for (base, name) in cases {
        // llama.cpp's converter drops the scales of the third.
        for extension in ["", "gguf"].into_iter().filter(|it| it.is_empty() || name != "llama-lora-c") {
            let [base, adapter] = [base, name].map(|name| tiny(name).with_extension(extension));
            let (mut engine, expected) = (load(&open(&base), &with(&[adapter], cpu())), tiny_reference(name));
            follow(&mut engine, Some(0), tiny_prompt(name), &expected["tokens"], &expected["top_logprobs"], 0.03);
        }
    }
}

#[test]
fn each_sequence_of_a_batch_has_the_bits_of_its_own_adapter_alone() {
    let (model, prompt) = (open(&tiny("llama")), &tiny_prompt("llama")[..40]);
    let paths = ["llama-lora-a", "llama-lora-b", "llama-lora-c"].map(tiny);
    let choices = [None, Some(0), Some(1), Some(2)];
    let alone = choices.map(|choice| {
        let mut engine = load(&model, &with(choice.map_or(&[], |index| &paths[index..=index]), cpu()));
        let id = start(&mut engine, choice.map(|_| 0));
        go_on(&mut engine, id, prompt, 4).logits_digest
    });
    assert!((1..4).all(|index| !alone[..index].contains(&alone[index])));
    for device in [cpu(), Options { numerics: Numerics::Portable, ..lavapipe() }] {
        let mut engine = load(&model, &with(&paths, device));
        let ids = choices.map(|choice| start(&mut engine, choice));
        ids.iter().for_each(|&id| engine.submit(id, greedy(prompt, 4)).unwrap());
        let answers = run_all(&mut engine, &ids);
        assert!(
            answers.iter().zip(&alone).all(|(found, alone)| (found.cached_tokens, &found.logits_digest) == (0, alone))
        );

        engine.set_adapter(ids[0], Some(1)).unwrap();
        let switched = go_on(&mut engine, ids[0], prompt, 4);
        assert_eq!((switched.cached_tokens, &switched.logits_digest), (32, &alone[2]));
        assert!(matches!(engine.set_adapter(ids[0], Some(3)), Err(Error::NoAdapter { index: 3, count: 3 })));
    }
}

#[test]
fn prefixes_and_saved_states_keep_their_adapter() {
    let (model, paths) = (open(&tiny("llama")), ["llama-lora-a", "llama-lora-b"].map(tiny));
    let (mut engine, mut saved) = (load(&model, &with(&paths, cpu())), Vec::new());
    let prefix = engine.prefix_with(Some(1), &seeded(0, 30)).unwrap();
    let id = engine.sequence_with(Some(prefix), None).unwrap();
    engine.save(id, &mut saved).unwrap();

    let mut other = load(&model, &with(&paths[1..], cpu()));
    let Restored::Sequence(restored) = other.restore(&mut &saved[..]).unwrap() else { panic!("it was a sequence") };
    assert!(other.take_notices().is_empty());
    let mut third = load(&model, &with(&paths[1..], cpu()));
    let cold = start(&mut third, Some(0));
    let expected = go_on(&mut third, cold, &seeded(0, 33), 3).logits_digest;
    for (engine, id) in [(&mut engine, id), (&mut other, restored)] {
        assert_eq!(go_on(engine, id, &seeded(0, 33)[30..], 3).logits_digest, expected);
    }
    let refusal = load(&model, &with(&paths[..1], cpu())).restore(&mut &saved[..]);
    assert!(matches!(refusal, Err(Error::State(StateError::OtherAdapter))));
}
