//! Whole quantized folders against the files that llama.cpp's converter made of them.

use outcore_formats::BlockType::*;
use outcore_formats::ModelFile;

use crate::{tiny, values};

#[test]
fn a_quantized_folder_has_the_converters_values() {
    // AWQ's folder has the same codes as GPTQ's.
    let cases = [
        ("qwen3moe-gptq", "qwen3moe-gptq", [INT4_G128; 2]),
        ("qwen3moe-awq", "qwen3moe-gptq", [INT4_G128; 2]),
        ("qwen3moe-fp8", "qwen3moe-fp8", [F8_E4M3; 2]),
        ("qwen3moe-nvfp4", "qwen3moe-nvfp4", [F8_E4M3, NVFP4]),
        ("llama-fp8", "llama-fp8", [F8_E4M3; 2]),
        ("deepseek2-fp8", "deepseek2-fp8", [F8_E4M3; 2]),
        ("qwen35-packed", "qwen35-packed", [Q4_BF16; 2]),
    ];
    for (name, converted, [attention, feed_forward]) in cases {
        let base = name.split_once('-').unwrap().0;
        let [ours, theirs, plain] =
            [name, &format!("{converted}.gguf"), base].map(|name| ModelFile::open(&tiny(name)).unwrap());
        assert_eq!([ours.tensors().len(), theirs.tensors().len()], [plain.tensors().len(); 2], "{name}");
        for tensor in ours.tensors().iter().filter(|tensor| tensor.name.starts_with("blk.") && tensor.rows > 1) {
            let context = format!("{name} {}", tensor.name);
            if tensor.name.contains("attn_k_b") || tensor.name.contains("ffn_gate_inp") {
                assert_eq!(tensor.kind, F32, "{context}");
            } else if ["attn_", "ssm_out", "ffn_"].iter().any(|part| tensor.name.contains(part)) {
                assert_eq!(
                    tensor.kind,
                    if tensor.name.contains("ffn_") { feed_forward } else { attention },
                    "{context}"
                );
            }
            let [ours, theirs, plain] = [&ours, &theirs, &plain].map(|file| values(file, &tensor.name));
            assert!(ours == theirs, "{context}");
            let error: f32 = ours.iter().zip(&plain).map(|(ours, plain)| (ours - plain).powi(2)).sum();
            assert!(error < 0.02 * plain.iter().map(|value| value * value).sum::<f32>(), "{context}");
        }
    }
}
