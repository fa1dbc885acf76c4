//! Quantized safetensors, against their makers' decoders. `tests/quantized_reference.py` wrote the files.

use std::fs;
use std::path::Path;

use outcore_formats::BlockType::{self, *};
use outcore_formats::ModelFile;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::folder::Folder;
use crate::common::{assert_message, assert_refused, bytes, mutation, values};

const CASES: [(&str, BlockType); 16] = [
    ("gptq-128", INT4_G128),
    ("gptq-32", INT4_G32),
    ("gptq-rows", INT4_G128),
    ("awq-64", INT4_G64),
    ("awq-128-bf16", INT4_G128),
    ("packed-32", Q4_0),
    ("packed-32-bf16", Q4_BF16),
    ("packed-128-asymmetric", INT4_G128),
    ("packed-64-f32", INT4_F32),
    ("fp8-rows", F8_E4M3),
    ("fp8-tensor", F8_E4M3),
    ("fp8-blocks", F8_E4M3),
    ("fp8-experts", F8_E4M3),
    ("deepseek-fp8", F8_E4M3),
    ("deepseek-fp4", MXFP4),
    ("nvfp4", NVFP4),
];

struct Case {
    weights: Vec<u8>,
    header_bytes: usize,
    header: Value,
    config: Value,
    facts: Value,
}

impl Case {
    fn named(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/quantized");
        let weights = fs::read(folder.join(format!("{name}.safetensors"))).unwrap();
        let header_bytes = 8 + u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
        let header: Value = serde_json::from_slice(&weights[8..header_bytes]).unwrap();
        let parsed = |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap();
        let facts = parsed(&header["__metadata__"]["reference"]);
        Self { weights, header_bytes, header, config: parsed(&facts["config"]), facts }
    }

    fn save(&self) -> TempDir {
        let folder = Folder::granite().set("quantization_config", self.config.clone()).save();
        fs::write(folder.path().join("model.safetensors"), &self.weights).unwrap();
        folder
    }

    /// Replaces text in the header by as much other text.
    fn with(mut self, old: &str, new: &str) -> Self {
        let at = self.weights.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        self.weights[at..at + old.len()].copy_from_slice(new.as_bytes());
        self
    }
}

#[test]
fn values_are_those_of_the_makers_decoders() {
    for (name, kind) in CASES {
        let case = Case::named(name);
        let folder = case.save();
        let file = ModelFile::open(folder.path()).unwrap();
        let [tensor] = file.tensors() else { panic!("{name} has one matrix") };
        assert_eq!(tensor.kind, kind, "{name}");
        let is_rounded = case.facts["dtype"] == "torch.bfloat16";
        let as_decoded = |value: f32| 0.0 + if is_rounded { half::bf16::from_f32(value).to_f32() } else { value };
        let bytes = values(&file, &tensor.name).into_iter().map(as_decoded).flat_map(f32::to_le_bytes);
        let digest =
            bytes.fold(0xcbf2_9ce4_8422_2325_u64, |sum, byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        assert_eq!(digest.to_string(), case.facts["digest"], "{name}");
    }
}

#[test]
fn any_run_of_rows_is_a_slice_of_the_whole() {
    for (name, _) in CASES {
        let folder = Case::named(name).save();
        let file = ModelFile::open(folder.path()).unwrap();
        let tensor = &file.tensors()[0];
        let whole = bytes(&file, tensor);
        for rows in [1, 7, 19] {
            for (index, expected) in whole.chunks(rows * tensor.row_bytes()).enumerate() {
                let mut part = vec![0xff; expected.len()];
                let start = index * rows;
                file.read_rows(tensor, start..start + expected.len() / tensor.row_bytes(), &mut part).unwrap();
                assert!(part == expected, "{name} from row {start}");
            }
        }
    }
}

/// GPTQ's lines are too long to be read together, and AWQ's too many for one read.
#[test]
fn rows_of_a_large_matrix_that_goes_by_columns_are_a_slice_of_the_whole() {
    let (rows, columns) = (4096, 768);
    for (method, codes) in [("gptq", [columns / 8, rows]), ("awq", [columns, rows / 8])] {
        let groups = columns / 128;
        let mut header = json!({});
        let mut end = 0;
        for (part, dtype, size, shape) in [
            ("qweight", "I32", 4, codes),
            ("qzeros", "I32", 4, [groups, rows / 8]),
            ("scales", "F16", 2, [groups, rows]),
        ] {
            let offsets = [end, end + size * shape[0] * shape[1]];
            header[format!("model.layers.0.mlp.down_proj.{part}")] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            end = offsets[1];
        }
        let header = header.to_string().into_bytes();
        let data: Vec<u8> =
            (0..end as u64).map(|at| ((at * at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect();
        let folder = Folder::granite().set("quantization_config", json!({"quant_method": method, "bits": 4})).save();
        let weights = [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat();
        fs::write(folder.path().join("model.safetensors"), weights).unwrap();

        let file = ModelFile::open(folder.path()).unwrap();
        let tensor = &file.tensors()[0];
        let whole = bytes(&file, tensor);
        for direct in [false, true] {
            let mut part = vec![0; 203 * tensor.row_bytes()];
            file.files(direct).unwrap().read_rows(tensor, rows - 203..rows, &mut part).unwrap();
            assert!(whole.ends_with(&part), "{method}");
        }
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_without_the_weights() {
    let gptq = |more: Value| merged(json!({"quant_method": "gptq", "bits": 4}), more);
    let awq = |more: Value| merged(json!({"quant_method": "awq", "bits": 4}), more);
    let compressed = |format: &str, weights: Value| json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": {"weights": weights}}});
    let int4 = |more: Value| compressed("pack-quantized", merged(json!({"num_bits": 4, "group_size": 32}), more));
    let layers = json!({"lm_head": {"quant_algo": "INT4_AWQ"}});
    let cases = [
        (gptq(json!({"bits": 8})), "bits = 8"),
        (gptq(json!({"desc_act": true})), "desc_act = true"),
        (gptq(json!({"group_size": 16})), "group_size = 16"),
        (gptq(json!({"checkpoint_format": "marlin"})), "marlin"),
        (gptq(json!({"is_marlin_format": true})), "is_marlin_format"),
        (gptq(json!({"pack_dtype": "int16"})), "int16"),
        (gptq(json!({"rotation": "hadamard"})), "rotation"),
        (gptq(json!({"dynamic": {"-:.*attn.*": {}, "+:.*down.*": {"bits": 2}}})), "bits = 2"),
        (awq(json!({"version": "gemv"})), "gemv"),
        (awq(json!({"zero_point": false})), "zero_point"),
        (awq(json!({"backend": "llm-awq"})), "llm-awq"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (json!({"quant_method": "fp8", "weight_block_size": [1, 32]}), "weight_block_size = [1,32]"),
        (json!({"quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}), "INT4_AWQ"),
        (int4(json!({"actorder": "group"})), "actorder"),
        (int4(json!({"strategy": "tensor"})), "strategy"),
        (compressed("int-quantized", json!({"num_bits": 8})), "num_bits = 8"),
        (compressed("marlin-24", json!({"num_bits": 4})), "marlin-24"),
        (compressed("mxfp8-quantized", json!({"type": "float", "group_size": 32})), "group_size = 32"),
        (merged(int4(json!({})), json!({"transform_config": {"config_groups": {}}})), "transform_config"),
        (merged(int4(json!({})), json!({"sparsity_config": {"format": "sparse-bitmask"}})), "sparse-bitmask"),
        (json!({"quant_method": "auto-round"}), "auto-round"),
    ];
    for (config, cause) in cases {
        let folder = Folder::granite().set("quantization_config", config).save();
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        assert_refused(folder.path(), &["config.json", cause, "GGUF"]);
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

#[test]
fn a_matrix_that_lacks_a_part_is_refused() {
    let cases = [
        ("gptq-32", ".qzeros", ".xzeros", "lacks its model.layers.0.mlp.down_proj.qzeros"),
        ("packed-128-asymmetric", "weight_zero_point", "weight_zero_poinx", "weight_zero_point"),
        ("nvfp4", "weight_global_scale", "weight_global_scalx", "weight_scale_2"),
        ("fp8-blocks", "weight_scale_inv", "weight_scale_inx", "F8_E4M3"),
        ("fp8-blocks", "[2,2]", "[1,4]", "[1, 4]"),
        ("awq-64", "[6,32]", "[32,6]", "[32, 6]"),
    ];
    for (name, old, new, cause) in cases {
        assert_refused(Case::named(name).with(old, new).save().path(), &[cause]);
    }
}

#[test]
fn act_order_that_the_settings_deny_is_refused_as_it_is_read() {
    let mut case = Case::named("gptq-128");
    let start = case.header["model.layers.0.mlp.down_proj.g_idx"]["data_offsets"][0].as_u64().unwrap() as usize;
    case.weights[case.header_bytes + start + 4 * 200] = 0;
    let folder = case.save();
    let file = ModelFile::open(folder.path()).unwrap();
    let tensor = &file.tensors()[0];
    assert_message(file.read_rows(tensor, 0..1, &mut vec![0; tensor.row_bytes()]).unwrap_err(), &["act-order"]);
}

#[test]
fn a_damaged_header_gives_an_error_or_a_view_that_can_be_read() {
    let patches =
        ["1", "16", "32", "1,1", "\"U8\" ", "\"I32\"", "\"F16\"", "\"F32\""].map(|text| text.as_bytes().to_vec());
    for name in ["awq-64", "fp8-experts"] {
        let case = Case::named(name);
        let folder = case.save();
        mutation::check(folder.path(), &folder.path().join("model.safetensors"), case.header_bytes, patches.to_vec());
    }
}
