//! The settings and tensors of each model, under the names that transformers gives them.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::tokenizer::{self, END_ID, START_ID};
use crate::weights::{Stored, Weights};

/// Of the embeddings.
const ROWS: usize = 512;
const HEADS: usize = 4;
/// Well inside the tests' prompts, and no multiple of a page.
const WINDOW: usize = 40;
const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";
const LINEAR: &str = "linear_attention";

pub fn write(name: &str, folder: &Path) {
    let model = match name {
        "llama" => llama(),
        "qwen2" => qwen2(),
        "qwen3" => qwen3(),
        "qwen3moe" => qwen3_moe(),
        "granitemoe" => granite_moe(),
        "gemma3" => gemma3(),
        "gemma4" => gemma4(),
        "gpt-oss" => gpt_oss(),
        "qwen35" => qwen35(),
        "qwen35moe" => qwen35_moe(),
        "deepseek3" => deepseek3(),
        "nemotron-h" => nemotron_h(),
        "llama-lora-a" => return write_llama_adapter(folder, 8),
        "llama-lora-b" => return write_llama_adapter(folder, 4),
        _ => panic!("there is no recipe for the test model {name}"),
    };
    fs::write(folder.join("config.json"), model.config.to_string()).unwrap();
    model.weights.write(&folder.join("model.safetensors"));
    tokenizer::write(folder);
}

fn merged(mut settings: Value, more: Value) -> Value {
    settings.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    settings
}

/// A model in the making. Its methods add the tensors that several families have, and `layer` is their names' start.
struct Model {
    config: Value,
    weights: Weights,
    width: usize,
    /// Of the norms' weights: 0 in the families that add one to them.
    norm_centre: f32,
}

impl Model {
    /// With its embeddings, its last norm and its head.
    fn new(stored: Stored, norm_centre: f32, settings: Value) -> Self {
        let common = json!({
            "vocab_size": ROWS, "num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": 2,
            "max_position_embeddings": 512, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
            "bos_token_id": START_ID, "eos_token_id": END_ID,
        });
        let config = merged(common, settings);
        let width = config["hidden_size"].as_u64().unwrap() as usize;
        let mut model = Self { config, weights: Weights::new(stored, 1), width, norm_centre };
        if model.config["tie_word_embeddings"] == true {
            model.weights.matrix("model.embed_tokens.weight", &[ROWS, width], 2.0);
            // With weights of one sign, the model would repeat its input token for ever.
            model.weights.tensor("model.norm.weight", &[width], |noise| noise.signum() + norm_centre - 1.0);
        } else {
            model.weights.tensor("model.embed_tokens.weight", &[ROWS, width], |noise| 0.3 * noise);
            model.norm("model.norm", width);
            model.weights.matrix("lm_head.weight", &[ROWS, width], 2.0);
        }
        model
    }

    fn count(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap_or_else(|| panic!("the recipe lacks {key}")) as usize
    }

    fn layers(&self) -> Vec<String> {
        (0..self.count("num_hidden_layers")).map(|index| format!("model.layers.{index}")).collect()
    }

    fn norm(&mut self, name: &str, length: usize) {
        self.weights.vector(&format!("{name}.weight"), length, self.norm_centre, 0.3);
    }

    fn linear(&mut self, name: &str, rows: usize, columns: usize) {
        self.weights.matrix(&format!("{name}.weight"), &[rows, columns], 1.0);
    }

    fn bias(&mut self, name: &str, length: usize) {
        self.weights.vector(&format!("{name}.bias"), length, 0.0, 0.1);
    }

    fn layer_norms(&mut self, layer: &str) {
        self.norm(&format!("{layer}.input_layernorm"), self.width);
        self.norm(&format!("{layer}.post_attention_layernorm"), self.width);
    }

    /// The layer's two norms, and its attention.
    fn attention(&mut self, layer: &str, head_size: usize) {
        self.linear(&format!("{layer}.self_attn.q_proj"), HEADS * head_size, self.width);
        self.attention_but_queries(layer, head_size);
    }

    fn attention_but_queries(&mut self, layer: &str, head_size: usize) {
        let kv_rows = self.count("num_key_value_heads") * head_size;
        self.layer_norms(layer);
        self.linear(&format!("{layer}.self_attn.k_proj"), kv_rows, self.width);
        self.linear(&format!("{layer}.self_attn.v_proj"), kv_rows, self.width);
        self.linear(&format!("{layer}.self_attn.o_proj"), self.width, HEADS * head_size);
    }

    fn head_norms(&mut self, layer: &str, head_size: usize) {
        self.norm(&format!("{layer}.self_attn.q_norm"), head_size);
        self.norm(&format!("{layer}.self_attn.k_norm"), head_size);
    }

    fn attention_biases(&mut self, layer: &str, head_size: usize) {
        self.bias(&format!("{layer}.self_attn.q_proj"), HEADS * head_size);
        for part in ["k_proj", "v_proj"] {
            self.bias(&format!("{layer}.self_attn.{part}"), self.count("num_key_value_heads") * head_size);
        }
    }

    fn mlp(&mut self, name: &str, inner: usize) {
        self.linear(&format!("{name}.gate_proj"), inner, self.width);
        self.linear(&format!("{name}.up_proj"), inner, self.width);
        self.linear(&format!("{name}.down_proj"), self.width, inner);
    }

    fn gemma_mlp(&mut self, layer: &str, inner: usize) {
        self.norm(&format!("{layer}.pre_feedforward_layernorm"), self.width);
        self.mlp(&format!("{layer}.mlp"), inner);
        self.norm(&format!("{layer}.post_feedforward_layernorm"), self.width);
    }

    /// The layer's two norms, and its gated delta net.
    fn delta_net(&mut self, layer: &str) {
        let heads = self.count("linear_num_value_heads");
        let head_size = self.count("linear_value_head_dim");
        let values = heads * head_size;
        let channels = 2 * self.count("linear_num_key_heads") * self.count("linear_key_head_dim") + values;
        let name = |part: &str| format!("{layer}.linear_attn.{part}");
        self.layer_norms(layer);
        for (part, rows) in [("qkv", channels), ("z", values), ("a", heads), ("b", heads)] {
            self.linear(&name(&format!("in_proj_{part}")), rows, self.width);
        }
        self.weights.matrix(&name("conv1d.weight"), &[channels, 1, 4], 1.0);
        // Some heads forget within a few tokens, and some remember most of a prompt.
        self.weights.vector(&name("A_log"), heads, -2.0, 1.5);
        self.weights.vector(&name("dt_bias"), heads, -1.0, 1.0);
        self.weights.vector(&name("norm.weight"), head_size, 1.0, 0.3);
        self.weights.matrix(&name("out_proj.weight"), &[self.width, values], 0.25);
    }
}

/// Its rows are no multiples of 256, and it is the one model in F16.
fn llama() -> Model {
    let settings = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 192, "intermediate_size": 352,
        "rope_parameters": {
            "rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    });
    let mut model = Model::new(Stored::F16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 48);
        model.mlp(&format!("{layer}.mlp"), 352);
    }
    model
}

fn write_llama_adapter(folder: &Path, rank: usize) {
    let modules = [
        ("self_attn.q_proj", [192, 192]),
        ("self_attn.k_proj", [96, 192]),
        ("self_attn.v_proj", [96, 192]),
        ("self_attn.o_proj", [192, 192]),
        ("mlp.gate_proj", [352, 192]),
        ("mlp.up_proj", [352, 192]),
        ("mlp.down_proj", [192, 352]),
    ];
    let mut weights = Weights::new(Stored::BF16, rank as u64);
    for layer in 0..2 {
        for (module, [rows, columns]) in modules {
            let name = format!("base_model.model.model.layers.{layer}.{module}");
            weights.matrix(&format!("{name}.lora_A.weight"), &[rank, columns], 1.0);
            weights.matrix(&format!("{name}.lora_B.weight"), &[rows, rank], 0.15);
        }
    }
    weights.write(&folder.join("adapter_model.safetensors"));
    let targets = modules.map(|(module, _)| module);
    let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets});
    fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
}

/// Latent attention. Both of its layers come before those with experts.
fn deepseek3() -> Model {
    let settings = json!({
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "hidden_size": 128,
        "intermediate_size": 192, "num_key_value_heads": HEADS, "q_lora_rank": 96, "kv_lora_rank": 64,
        "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 48, "n_routed_experts": 8,
        "num_experts_per_tok": 2,
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        let name = |part: &str| format!("{layer}.self_attn.{part}");
        model.layer_norms(&layer);
        model.linear(&name("q_a_proj"), 96, 128);
        model.norm(&name("q_a_layernorm"), 96);
        model.linear(&name("q_b_proj"), HEADS * (32 + 32), 96);
        model.linear(&name("kv_a_proj_with_mqa"), 64 + 32, 128);
        model.norm(&name("kv_a_layernorm"), 64);
        model.linear(&name("kv_b_proj"), HEADS * (32 + 48), 64);
        model.linear(&name("o_proj"), 128, HEADS * 48);
        model.mlp(&format!("{layer}.mlp"), 192);
    }
    model
}

fn qwen2() -> Model {
    let settings = json!({
        "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "hidden_size": 128, "intermediate_size": 192,
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 32);
        model.attention_biases(&layer, 32);
        model.mlp(&format!("{layer}.mlp"), 192);
    }
    model
}

/// Its rows are multiples of 256, so every block type can hold them.
fn qwen3() -> Model {
    let settings = json!({
        "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 256, "intermediate_size": 512,
        "head_dim": 128, "tie_word_embeddings": true,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128,
        },
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 128);
        model.head_norms(&layer, 128);
        model.mlp(&format!("{layer}.mlp"), 512);
    }
    model
}

fn qwen3_moe() -> Model {
    let settings = json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 256, "head_dim": 64,
        "intermediate_size": 512, "moe_intermediate_size": 256, "num_local_experts": 12, "num_experts_per_tok": 3,
        "norm_topk_prob": true,
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 64);
        model.head_norms(&layer, 64);
        model.linear(&format!("{layer}.mlp.gate"), 12, 256);
        (0..12).for_each(|expert| model.mlp(&format!("{layer}.mlp.experts.{expert}"), 256));
    }
    model
}

fn granite_moe() -> Model {
    let settings = json!({
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "hidden_size": 128,
        "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 2, "attention_multiplier": 0.125,
        "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5,
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 32);
        model.linear(&format!("{layer}.block_sparse_moe.router.layer"), 6, 128);
        model.weights.matrix(&format!("{layer}.block_sparse_moe.input_linear.weight"), &[6, 2 * 96, 128], 1.0);
        model.weights.matrix(&format!("{layer}.block_sparse_moe.output_linear.weight"), &[6, 128, 96], 1.0);
    }
    model
}

/// Five layers have a window, and the sixth has none.
fn gemma3() -> Model {
    let settings = json!({
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_size": 128,
        "intermediate_size": 192, "num_hidden_layers": 6, "head_dim": 64, "query_pre_attn_scalar": 32,
        "sliding_window": WINDOW, "max_position_embeddings": 1024, "tie_word_embeddings": true,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        },
    });
    let mut model = Model::new(Stored::BF16, 0.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 64);
        model.head_norms(&layer, 64);
        model.gemma_mlp(&layer, 192);
    }
    model
}

/// Each layer has embeddings of its own, and the last two read the keys and values of the two before them.
fn gemma4() -> Model {
    let kinds = [SLIDING, SLIDING, FULL, SLIDING, FULL];
    let settings = json!({
        "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "hidden_size": 128,
        "intermediate_size": 192, "num_hidden_layers": 5, "layer_types": kinds, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": true, "num_key_value_heads": 1, "head_dim": 32, "global_head_dim": 64,
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": ROWS, "sliding_window": WINDOW,
        "final_logit_softcapping": 12.0, "max_position_embeddings": 1024, "tie_word_embeddings": true,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    model.linear("model.embed_tokens_per_layer", ROWS, 5 * 32);
    model.linear("model.per_layer_model_projection", 5 * 32, 128);
    model.norm("model.per_layer_projection_norm", 32);
    for (index, layer) in model.layers().iter().enumerate() {
        let head_size = if kinds[index] == FULL { 64 } else { 32 };
        model.attention(layer, head_size);
        model.norm(&format!("{layer}.self_attn.q_norm"), head_size);
        // This family does not divide its scores by the root of the head size.
        let small = 1.0 / (head_size as f32).sqrt();
        model.weights.vector(&format!("{layer}.self_attn.k_norm.weight"), head_size, small, 0.3 * small);
        model.gemma_mlp(layer, if index < 3 { 192 } else { 2 * 192 });
        model.linear(&format!("{layer}.per_layer_input_gate"), 32, 128);
        model.linear(&format!("{layer}.per_layer_projection"), 128, 32);
        model.norm(&format!("{layer}.post_per_layer_input_norm"), 128);
        model.weights.vector(&format!("{layer}.layer_scalar"), 1, 0.8, 0.1);
    }
    model
}

/// It has a window, attention sinks, and experts in MXFP4 with biases.
fn gpt_oss() -> Model {
    let settings = json!({
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": 160, "intermediate_size": 96,
        "head_dim": 64, "layer_types": [SLIDING, FULL], "sliding_window": WINDOW, "num_local_experts": 6,
        "num_experts_per_tok": 2, "attention_bias": true, "swiglu_limit": 7.0, "max_position_embeddings": 1024,
        "quantization_config": {"quant_method": "mxfp4"},
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128,
            "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false,
        },
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    for layer in model.layers() {
        model.attention(&layer, 64);
        model.attention_biases(&layer, 64);
        model.bias(&format!("{layer}.self_attn.o_proj"), 160);
        model.weights.vector(&format!("{layer}.self_attn.sinks"), HEADS, 3.0, 1.0);
        model.linear(&format!("{layer}.mlp.router"), 6, 160);
        model.bias(&format!("{layer}.mlp.router"), 6);
        for (part, [rows, columns], exponent) in [("gate_up_proj", [2 * 96, 160], -4), ("down_proj", [160, 96], -9)] {
            let name = format!("{layer}.mlp.experts.{part}");
            model.weights.mxfp4(&name, [6, rows, columns], exponent);
            model.weights.tensor(&format!("{name}_bias"), &[6, rows], |noise| 0.1 * noise);
        }
    }
    model
}

/// Three delta nets, a layer of gated attention, and another of those as the multi-token block.
fn qwen35_family(settings: Value, feed_forward: fn(&mut Model, &str)) -> Model {
    let common = json!({
        "hidden_size": 128, "head_dim": 128, "num_hidden_layers": 4, "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
        "linear_conv_kernel_dim": 4, "mtp_num_hidden_layers": 1, "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [6, 5, 5],
            "mrope_interleaved": true,
        },
    });
    let mut model = Model::new(Stored::BF16, 0.0, merged(common, settings));
    for layer in &model.layers()[..3] {
        model.delta_net(layer);
        feed_forward(&mut model, &format!("{layer}.mlp"));
    }
    for layer in ["model.layers.3", "mtp.layers.0"] {
        // Each head's queries are followed by its gates.
        model.linear(&format!("{layer}.self_attn.q_proj"), 2 * HEADS * 128, 128);
        model.attention_but_queries(layer, 128);
        model.head_norms(layer, 128);
        feed_forward(&mut model, &format!("{layer}.mlp"));
    }
    model.linear("mtp.fc", 128, 2 * 128);
    for name in ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"] {
        model.norm(name, 128);
    }
    model
}

fn qwen35() -> Model {
    let settings = json!({
        "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "intermediate_size": 192,
        "linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    });
    qwen35_family(settings, |model, name| model.mlp(name, 192))
}

fn qwen35_moe() -> Model {
    let settings = json!({
        "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "num_experts": 6,
        "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    });
    qwen35_family(settings, |model, name| {
        model.weights.matrix(&format!("{name}.gate.weight"), &[6, 128], 3.0);
        model.weights.matrix(&format!("{name}.experts.gate_up_proj"), &[6, 2 * 64, 128], 1.0);
        model.weights.matrix(&format!("{name}.experts.down_proj"), &[6, 128, 64], 0.25);
        model.mlp(&format!("{name}.shared_expert"), 96);
        model.linear(&format!("{name}.shared_expert_gate"), 1, 128);
    })
}

/// Layers of one block each: Mamba-2, a dense network, attention without RoPE, and experts with no gate.
fn nemotron_h() -> Model {
    let pattern = "M-M*E";
    let settings = json!({
        "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "hidden_size": 128, "head_dim": 32,
        "intermediate_size": 160, "num_hidden_layers": pattern.len(), "hybrid_override_pattern": pattern,
        "mamba_num_heads": 4, "mamba_head_dim": 48, "ssm_state_size": 32, "n_groups": 2, "n_routed_experts": 6,
        "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 160, "max_position_embeddings": 1024,
    });
    let mut model = Model::new(Stored::BF16, 1.0, settings);
    let network = |model: &mut Model, name: &str, inner: usize| {
        model.linear(&format!("{name}.up_proj"), inner, 128);
        model.weights.matrix(&format!("{name}.down_proj.weight"), &[128, inner], 0.25);
    };
    for (layer, kind) in model.layers().iter().zip(pattern.chars()) {
        let name = |part: &str| format!("{layer}.mixer.{part}");
        model.norm(&format!("{layer}.norm"), 128);
        match kind {
            'M' => {
                let values = 4 * 48;
                let channels = values + 2 * 2 * 32;
                model.linear(&name("in_proj"), values + channels + 4, 128);
                model.weights.matrix(&name("conv1d.weight"), &[channels, 1, 4], 1.0);
                model.bias(&name("conv1d"), channels);
                model.weights.vector(&name("A_log"), 4, -2.0, 1.5);
                model.weights.vector(&name("dt_bias"), 4, -1.0, 1.0);
                model.weights.vector(&name("D"), 4, 1.0, 0.3);
                model.norm(&name("norm"), values);
                model.weights.matrix(&name("out_proj.weight"), &[128, values], 0.25);
            }
            '*' => {
                for (part, rows) in [("q_proj", 128), ("k_proj", 64), ("v_proj", 64), ("o_proj", 128)] {
                    model.linear(&name(part), rows, 128);
                }
            }
            'E' => {
                model.linear(&name("gate"), 6, 128);
                model.weights.vector(&name("gate.e_score_correction_bias"), 6, 0.0, 0.1);
                (0..6).for_each(|expert| network(&mut model, &name(&format!("experts.{expert}")), 96));
                network(&mut model, &name("shared_experts"), 160);
            }
            _ => network(&mut model, &format!("{layer}.mixer"), 160),
        }
    }
    model
}
