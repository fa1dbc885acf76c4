//! Safetensors folders that a test writes itself.

use std::fs;

use outcore_formats::{BlockType, quantize};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// Tensors of BF16, in which each value is the number of its row.
pub struct Folder {
    pub config: Value,
    pub tensors: Vec<(String, Vec<usize>)>,
}

impl Folder {
    pub fn granite() -> Self {
        let config = json!({
            "model_type": "granitemoe", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1,
            "intermediate_size": 2, "num_local_experts": 3, "num_experts_per_tok": 1, "vocab_size": 5,
            "max_position_embeddings": 64, "tie_word_embeddings": true, "rope_scaling": null, "rope_theta": 500,
        });
        Self { config, tensors: vec![] }
            .with("model.embed_tokens.weight", &[5, 8])
            .with("model.norm.weight", &[8])
            .with("model.layers.0.self_attn.q_proj.weight", &[8, 8])
            .with("model.layers.0.block_sparse_moe.router.layer.weight", &[3, 8])
            .with("model.layers.0.block_sparse_moe.input_linear.weight", &[3, 4, 8])
            .with("model.layers.0.mlp.experts.1.down_proj.weight", &[2, 8])
            .with("model.layers.0.mlp.experts.0.down_proj.weight", &[2, 8])
    }

    pub fn with(mut self, name: &str, shape: &[usize]) -> Self {
        self.tensors.push((name.into(), shape.into()));
        self
    }

    pub fn set(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    pub fn weights(tensors: &[(String, Vec<usize>)]) -> Vec<u8> {
        let (mut header, mut data) = (Map::from_iter([("__metadata__".into(), json!({"format": "pt"}))]), vec![]);
        for (name, shape) in tensors {
            let values: Vec<_> =
                (0..shape.iter().product()).map(|i: usize| (i / shape[shape.len() - 1]) as f32).collect();
            let start = data.len();
            data.resize(start + 2 * values.len(), 0);
            quantize(BlockType::BF16, &values, &mut data[start..]);
            header.insert(name.clone(), json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]}));
        }
        let header = serde_json::to_vec(&header).unwrap();
        [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
    }

    pub fn save(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        fs::write(folder.path().join("model.safetensors"), Self::weights(&self.tensors)).unwrap();
        folder
    }

    /// With a file for each tensor.
    pub fn save_sharded(&self) -> TempDir {
        let (folder, mut map) = (self.save(), Map::new());
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        for (index, tensor) in self.tensors.chunks(1).enumerate() {
            fs::write(folder.path().join(format!("{index}.safetensors")), Self::weights(tensor)).unwrap();
            map.insert(tensor[0].0.clone(), json!(format!("{index}.safetensors")));
        }
        fs::write(folder.path().join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
        folder
    }
}
