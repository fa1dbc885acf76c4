//! What a model's files say beside their usual tensors, against transformers, PEFT and llama.cpp.

use outcore::{BlockType, Options};
use serde_json::json;

use crate::common::model_files::*;
use crate::fixtures::*;

#[test]
fn a_tied_folder_whose_head_differs_keeps_it_as_transformers_does() {
    let folder = with_fields("llama", "config.json", json!({"tie_word_embeddings": true}));
    let expected = tiny_reference("llama");
    for model in both_forms(&folder) {
        let mut engine = load(&model, &cpu());
        follow(&mut engine, None, tiny_prompt("llama"), &expected["tokens"], &expected["top_logprobs"], 0.03);
    }
}

#[test]
fn adapters_of_the_head_match_peft_whether_or_not_it_is_tied() {
    for base in ["llama", "qwen3"] {
        let name = format!("{base}-lora-head");
        let options = Options { adapters: vec![tiny(&name)], ..cpu() };
        let expected = tiny_reference(&name);
        for path in [tiny(base), tiny(base).with_extension("gguf")] {
            let mut engine = load(&open(&path), &options);
            follow(&mut engine, Some(0), tiny_prompt(&name), &expected["tokens"], &expected["top_logprobs"], 0.03);
        }
        // The adapter's copy of the head is not rounded, and the model's is.
        let conversions = Conversions::of(&tiny(base));
        for kind in [BlockType::Q8_0, BlockType::Q6_K, BlockType::Q4_0] {
            planned(&open(&conversions.by_us(kind)), &options).unwrap();
        }
    }
}

/// The self-check runs such an excerpt on a real GPU, and on no software driver.
#[test]
fn every_familys_excerpt_has_whole_layers_of_experts_and_every_family_can_be_split() {
    for name in TINY.into_iter().chain(FAMILIES).chain(["deep", "deepmoe"]) {
        let graph = outcore_models::build(&outcore_formats::ModelFile::open(&tiny(name)).unwrap()).unwrap();
        let excerpt = graph.excerpt();
        let combines = excerpt.ops.iter().filter(|op| matches!(op, outcore_ops::Op::MoeCombine { .. })).count();
        let layers = excerpt.expert_layers();
        assert!(layers.len() == combines && layers.iter().all(|layer| layer.matrices.len() >= 2), "{name}");
        assert!(graph.feed_forwards().len() >= graph.attentions().count() + graph.recurrences().count(), "{name}");
    }
}
