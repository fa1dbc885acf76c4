//! `--draft auto` takes the best draft model that there is, and that never costs.

use std::fs;

use outcore::{Bytes, Draft, Notice, Options, Request, Sampling, Setup};

use crate::common::drafts::*;
use crate::fixtures::*;

const BLOCK: &str = "the model's multi-token block";

fn auto() -> Options {
    Options { draft: Draft::Auto, context: Some(512), ..cpu() }
}

fn of_drafters(setup: &mut Setup) -> Vec<Notice> {
    let is_of_a_drafter = |it: &Notice| matches!(it, Notice::Drafter { .. } | Notice::DrafterLeftOut { .. });
    setup.take_notices().into_iter().filter(is_of_a_drafter).collect()
}

#[test]
fn the_models_own_block_is_used_where_it_fits_and_left_out_where_it_does_not() {
    let model = open(&tiny("qwen35"));
    let mut roomy = planned(&model, &auto()).unwrap();
    assert_eq!(of_drafters(&mut roomy), [Notice::Drafter { name: BLOCK.into() }]);
    let alone = planned(&model, &Options { draft: Draft::Ngram, ..auto() }).unwrap().plan().minimum_bytes;
    assert_eq!(roomy.plan().minimum_bytes, alone);

    let tight = Options { ram: Some(alone.ram + Bytes(64 << 10)), ..auto() };
    let notices = of_drafters(&mut planned(&model, &tight).unwrap());
    assert!(matches!(&notices[..], [Notice::DrafterLeftOut { name, .. }] if name == BLOCK), "{notices:?}");
    assert_refused(planned(&model, &Options { draft: Draft::Mtp, ..tight }), "drafter");
}

#[test]
fn a_damaged_file_beside_the_model_is_left_out_unless_it_was_named() {
    let files = Conversions::of(&tiny("llama"));
    let path = files.by_us(outcore::BlockType::Q8_0);
    let damaged = files.folder.path().join("mtp-ours.gguf");
    fs::write(&damaged, &fs::read(&path).unwrap()[..200]).unwrap();
    let model = open(&path);
    let notices = of_drafters(&mut planned(&model, &auto()).unwrap());
    assert!(matches!(&notices[..], [Notice::DrafterLeftOut { name, .. }] if name.ends_with("mtp-ours.gguf")));
    assert!(planned(&model, &Options { draft_model: Some(damaged), ..auto() }).is_err());
    assert_eq!(of_drafters(&mut planned(&model, &Options { draft: Draft::Ngram, ..auto() }).unwrap()), []);
}

#[test]
fn a_drafter_that_is_never_right_leaves_its_memory_to_weights() {
    let model = open(&tiny("qwen35"));
    let options = Options { draft: Draft::Mtp, ..auto() };
    let least = planned(&model, &options).unwrap().plan().minimum_bytes.ram;
    let mut engine = load(&model, &Options { ram: Some(least + Bytes(64 << 10)), ..options });
    let on_disk = engine.plan().on_disk;
    let sampling = Sampling { temperature: 2.0, top_k: 0, seed: 1, ..Sampling::default() };
    let request = || Request { sampling, ..greedy(&seeded(1, 20), 200) };
    let expected = outcome(&answer(&mut load(&model, &cpu()), request()));
    // It rests once it has lost as much time as the load took.
    let rests = |_| {
        assert_eq!(outcome(&answer(&mut engine, request())), expected);
        engine.take_notices().contains(&Notice::DrafterRests)
    };
    assert!((0..500).any(rests));
    assert!(engine.plan().on_disk < on_disk);
}
