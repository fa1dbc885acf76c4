//! Against what transformers computes in float32.

use outcore::{ChatTemplate, Message, Options};

use crate::fixtures::*;

fn real_model_matches(name: &str) {
    let model = open(&real(name));
    let (tokenizer, mut engine) = (model.tokenizer().unwrap(), load(&model, &cpu()));
    for case in reference(name)["cases"].as_array().unwrap() {
        let prompt = match case["prompt"].as_str() {
            Some(text) => tokenizer.encode_prompt(text).unwrap(),
            None => {
                let messages: Vec<Message> = serde_json::from_value(case["messages"].clone()).unwrap();
                let template = ChatTemplate::of_model(tokenizer).unwrap();
                assert_eq!(template.render(&messages).unwrap(), case["rendered"]);
                template.encode(tokenizer, &messages).unwrap()
            }
        };
        assert_eq!(prompt, ids(&case["prompt_ids"]));
        let worst = follow(&mut engine, None, prompt, &case["greedy_ids"], &case["top5"], 0.1);
        println!("{name}, {}: logprobs within {worst}", case["name"]);
    }
}

#[test]
fn smollm2_matches() {
    real_model_matches(SMOLLM2);
}

#[test]
fn granite_matches() {
    real_model_matches(GRANITE);
}

/// Its weights take 6 GB.
#[test]
fn smollm3_matches_in_a_thorough_run() {
    if std::env::var_os("OUTCORE_TEST_THOROUGH").is_some() {
        real_model_matches("smollm3-3b");
    }
}

/// The experts of gpt-oss and DeepSeek V4 are quantized, so their inputs are too.
fn tolerance(name: &str) -> f32 {
    if matches!(name, "gpt-oss" | "deepseek4") { 0.1 } else { 0.03 }
}

fn tiny_models_match(names: &[&str], options: &Options) {
    for name in names {
        let (mut engine, expected) = (load(&open(&tiny(name)), options), tiny_reference(name));
        let worst = follow(
            &mut engine,
            None,
            tiny_prompt(name),
            &expected["tokens"],
            &expected["top_logprobs"],
            tolerance(name),
        );
        println!("{name} on {}: logprobs within {worst}", engine.device());
    }
}

#[test]
fn tiny_models_match_on_the_cpu() {
    tiny_models_match(&[&TINY[..], &FAMILIES].concat(), &cpu());
}

#[test]
fn tiny_models_match_on_lavapipe() {
    tiny_models_match(&["llama", "gpt-oss"], &lavapipe());
    use_rig(outcore::Rig { skip_self_check: false, ..usual_rig() });
    tiny_models_match(&["qwen3moe", "gemma4moe", "qwen35"], &lavapipe());
}

#[test]
fn the_files_of_llama_cpps_converter_match() {
    for name in FAMILIES {
        // Where the converter drops a setting, transformers has been run without it too.
        let own = std::fs::read(tiny(name).join("expected-gguf.json"));
        let expected = own.map_or_else(|_| tiny_reference(name), |bytes| serde_json::from_slice(&bytes).unwrap());
        let model = open(&tiny(name).with_extension("gguf"));
        let prompt = model.tokenizer().unwrap().encode(expected["prompt"].as_str().unwrap()).unwrap();
        assert_eq!(prompt, ids(&expected["prompt_tokens"]), "{name}");
        follow(
            &mut load(&model, &cpu()),
            None,
            prompt,
            &expected["tokens"],
            &expected["top_logprobs"],
            tolerance(name),
        );
    }
}
