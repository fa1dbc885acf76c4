//! Qwen4, DeepSeek V4 and GLM-5.3, whose folders come in several forms.

use std::fs;
use std::ops::ControlFlow::Continue;

use outcore_formats::{Array, BlockType, IfExists, ModelFile, Settings, Tensor, Value, write_quantized};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::families::{both, own_settings, variant};
use crate::{assert_refused, bytes, tiny, values};

const TABLE: &str = "per_layer_token_embd.weight";

fn open(name: &str) -> ModelFile {
    ModelFile::open(&tiny(name)).unwrap()
}

/// The names and shapes of the tensors before the multi-token block, which only some forms have.
fn shapes(file: &ModelFile) -> Vec<(&str, [usize; 3])> {
    let count = |key| own_settings(file).count(key).unwrap().unwrap_or(0);
    let block = format!("blk.{}.", count("block_count") - count("nextn_predict_layers"));
    let own = file.tensors().iter().filter(|tensor| !tensor.name.starts_with(&block));
    let mut list: Vec<_> = own.map(|t| (t.name.as_str(), [t.columns, t.rows, t.stack])).collect();
    list.sort();
    list
}

/// The settings as they would be without the multi-token block.
fn plain_settings(file: &ModelFile) -> Settings {
    let mut own = own_settings(file);
    let block = own.count("nextn_predict_layers").unwrap().unwrap_or(0);
    let layers = own.count("block_count").unwrap().unwrap() - block;
    own.remove("nextn_predict_layers");
    own.insert("block_count", layers as u32);
    for (key, value) in own.clone().iter() {
        match value {
            _ if key.starts_with("rope.") || key.starts_with("ple.") => None,
            Value::Array(Array::Bool(items)) => own.insert(key, items[..layers].to_vec()),
            Value::Array(Array::I32(items)) => own.insert(key, items[..layers].to_vec()),
            Value::Array(Array::F32(items)) => own.insert(key, items[..layers].to_vec()),
            _ => None,
        };
    }
    own
}

/// `allowed` gives how far each value of a tensor may be off, as a share of its largest.
#[track_caller]
fn assert_same_model(ours: &ModelFile, theirs: &ModelFile, allowed: impl Fn(&Tensor) -> f32) {
    assert_eq!(shapes(ours), shapes(theirs));
    for (name, _) in shapes(ours) {
        let expected = values(theirs, name);
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let limit = largest * allowed(ours.tensor(name).unwrap());
        assert!(values(ours, name).iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() <= limit), "{name}");
    }
}

#[test]
fn flash_nexts_folder_is_the_converters_file() {
    let [ours, theirs] = both("qwen4exp");
    for tensor in theirs.tensors().iter().filter(|tensor| tensor.name.starts_with("blk.4.")) {
        assert!(values(&ours, &tensor.name) == values(&theirs, &tensor.name), "{}", tensor.name);
    }
    // The last bits of an exponential depend on the library.
    assert_same_model(&ours, &theirs, |tensor| if tensor.name.ends_with(".ssm_a") { 1e-6 } else { 0.0 });
    assert!(ours.tensors().iter().all(|tensor| tensor.kind == theirs.tensor(&tensor.name).unwrap().kind));
    let mut expected = own_settings(&theirs);
    expected.insert("vocab_size", 512);
    assert_eq!(own_settings(&ours), expected);
}

#[test]
fn deepseeks_multi_token_block_is_the_converters_file_of_it() {
    let theirs = open("drafters/mtp-deepseek4.gguf");
    // FP8 has three bits after the point.
    for (name, allowed) in [("deepseek4", 0.0), ("deepseek4-fp8", 0.0625)] {
        let ours = open(name).with_block_apart().unwrap().unwrap();
        for Tensor { name, .. } in theirs.tensors() {
            let expected = values(&theirs, name);
            // The converter makes Q8_0 of the joined matrix.
            let limit = (allowed + 0.005) * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            assert!(values(&ours, name).iter().zip(expected).all(|(a, b)| (a - b).abs() <= limit), "{name}");
        }
    }
    assert!(open("deepseek4-saved").with_block_apart().unwrap().is_none());
}

#[test]
fn what_transformers_saves_is_the_published_model() {
    for name in ["qwen4exp", "deepseek4", "glm5-next"] {
        for form in ["saved", "held"] {
            let [ours, published] = [open(&format!("{name}-{form}")), open(name)];
            let [mut own, mut expected] = [&ours, &published].map(plain_settings);
            // The list of recurrent layers overrides this.
            own.remove("full_attention_interval");
            expected.remove("full_attention_interval");
            assert_eq!(own, expected, "{name}-{form}");
            assert_same_model(&ours, &published, |_| 0.0);
        }
    }
}

#[test]
fn fp8_is_read_with_its_scales() {
    for (name, matrix) in [("qwen4exp", TABLE), ("deepseek4", "blk.1.attn_output_a.weight")] {
        let ours = open(&format!("{name}-fp8"));
        assert_eq!(ours.tensor(matrix).unwrap().kind, BlockType::F8_E4M3);
        // FP8 has three bits after the point.
        assert_same_model(&ours, &open(name), |tensor| if tensor.kind == BlockType::F8_E4M3 { 0.0625 } else { 0.0 });
    }
}

#[test]
fn any_rows_of_the_n_gram_table_can_be_read_alone() {
    for file in [open("qwen4exp"), open("qwen4exp-fp8")] {
        let table = file.tensor(TABLE).unwrap();
        let whole = bytes(&file, table);
        for rows in [1, 7, 300] {
            for (index, expected) in whole.chunks(rows * table.row_bytes()).enumerate() {
                let mut part = vec![0; expected.len()];
                let start = index * rows;
                file.read_rows(table, start..start + part.len() / table.row_bytes(), &mut part).unwrap();
                assert!(part == expected, "{rows} from row {start}");
            }
        }
    }
}

#[test]
fn quantizing_keeps_the_tables() {
    let folder = TempDir::new().unwrap();
    for name in ["qwen4exp", "deepseek4", "glm5-next"] {
        let [source, out] = [tiny(name), folder.path().join(name)];
        let source = ModelFile::open(&source).unwrap();
        write_quantized(&source, &Settings::new(), BlockType::Q8_0, &out, IfExists::Refuse, &mut |_, _| Continue(()))
            .unwrap();
        let written = ModelFile::open(&out).unwrap();
        assert_eq!(own_settings(&written), own_settings(&source));
        let is_exact = |name: &str| ["tid2eid", "_ape.", "_fn.", "indexer.proj"].iter().any(|part| name.contains(part));
        assert_same_model(&written, &source, |tensor| if is_exact(&tensor.name) { 0.0 } else { 0.005 });
    }
}

#[test]
fn qwen4_differs_from_flash_next_in_its_defaults_and_its_dense_layers() {
    let with_experts = crate::edited("qwen4exp", "config.json", |config| config["model_type"] = json!("qwen4_moe"));
    assert_eq!(ModelFile::open(with_experts.path()).unwrap().settings(), open("qwen4exp").settings());
    let dense = open("qwen4");
    assert_eq!(dense.settings().string("general.architecture").unwrap(), Some("qwen4exp"));
    assert_eq!(dense.tensor("blk.0.ffn_up.weight").unwrap().rows, 192);
    assert!(dense.tensor(TABLE).is_none() && own_settings(&dense).get("expert_count").is_none());
}

#[test]
fn glms_indexers_can_be_shared_by_a_pattern_or_a_period() {
    let types = |key: &str, value: Json| {
        let folder = variant("glm5-next", |config| {
            config["indexer_types"] = Json::Null;
            config[key] = value;
        });
        own_settings(&ModelFile::open(folder.path()).unwrap()).get("attention.indexer.types").cloned()
    };
    assert_eq!(types("index_topk_pattern", json!("FFSFS")), Some(vec![true, true, false, true, false].into()));
    assert_eq!(types("index_topk_freq", json!(3)), Some(vec![true, true, false, false, true].into()));
}

/// That is all that the check before a download has.
#[test]
fn a_header_without_its_weights_gives_the_same_settings() {
    let folder = variant("qwen4exp", |_| {});
    let path = folder.path().join("model.safetensors");
    let mut file = fs::read(&path).unwrap();
    let header = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    file[8 + header..].fill(0);
    fs::write(&path, file).unwrap();
    assert_eq!(ModelFile::open(folder.path()).unwrap().settings(), open("qwen4exp").settings());
}

#[test]
fn a_missing_shard_of_the_n_gram_table_is_named() {
    for shard in ["shard_0.", "shard_5.", "shard_11."] {
        let folder = variant("qwen4exp", |_| {});
        let path = folder.path().join("model.safetensors");
        let mut file = fs::read(&path).unwrap();
        // The tensor gets a name that the view has no use for.
        let name = format!("model.language_model.layers.2.ple.ple_embedding.ngram_embedding.{shard}");
        let at = file.windows(name.len()).position(|text| text == name.as_bytes()).unwrap();
        file[at..at + 7].copy_from_slice(b"visual.");
        fs::write(&path, file).unwrap();
        assert_refused(folder.path(), &[shard]);
    }
}

#[test]
fn variants_are_refused_by_name() {
    let cases = [
        ("qwen4exp", "output_gate_type", json!("silu")),
        ("qwen4exp", "output_gate_type", Json::Null),
        ("qwen4exp", "ple_layer_ids", json!([1, 3])),
        ("qwen4exp", "indexer_kv_heads", json!(2)),
        ("qwen4exp", "indexer_window", json!(64)),
        ("qwen4exp", "hc_gate", json!("tanh")),
        ("deepseek4", "compress_ratios", json!([0, 2, 2, 2])),
        ("deepseek4", "compress_ratios", json!([0, 4])),
        ("deepseek4", "engram_layer_ids", json!([1])),
        ("deepseek4", "index_source_layer_ids", json!([1])),
        ("deepseek4", "n_shared_experts", json!(2)),
        ("deepseek4-held", "mlp_layer_types", json!(["moe", "hash_moe", "moe", "moe"])),
        ("deepseek4-held", "compress_rates", json!({"compressed_sparse_attention": 8})),
        ("glm5-next", "qk_rope_head_dim", json!(64)),
        ("glm5-next", "mhc", json!(false)),
        ("glm5-next", "indexer_types", json!(["full", "full", "half", "full", "full"])),
    ];
    for (name, key, value) in cases {
        assert_refused(variant(name, |config| config[key] = value).path(), &[key]);
    }
    let magnified = variant("deepseek4", |config| config["rope_scaling"]["attention_factor"] = json!(1.2));
    assert_refused(magnified.path(), &["attention_factor"]);
}

/// The published files have these besides the tiny models' own.
#[test]
fn the_published_settings_that_change_nothing_pass() {
    let cases = [
        ("qwen4exp", json!({"mtp": {"hybrid": true, "num_hidden_layers": 1}, "mtp_use_dedicated_embeddings": false})),
        ("deepseek4", json!({"dspark_target_layer_ids": [1, 2, 3], "dspark_block_size": 5, "dspark_markov_rank": 256})),
        (
            "glm5-next",
            json!({
                "index_kpool_compress": true, "index_share_for_mtp_iteration": true, "indexer_rope_interleave": true,
                "moe_router_dtype": "float32",
            }),
        ),
    ];
    for (name, more) in cases {
        let folder = variant(name, |config| config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone()));
        assert_eq!(ModelFile::open(folder.path()).unwrap().settings(), open(name).settings());
    }
}
