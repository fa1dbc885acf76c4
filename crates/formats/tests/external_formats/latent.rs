//! The forms in which latent attention is stored.

use std::path::Path;
use std::process::Command;

use outcore_formats::{BlockType, ModelFile};
use serde_json::json;
use tempfile::TempDir;

use crate::{edited, tiny, values};

#[test]
fn an_early_gguf_file_is_seen_as_a_later_one() {
    let folder = TempDir::new().unwrap();
    let paths = [tiny("deepseek2.gguf"), folder.path().join("early.gguf")];
    let python = std::env::var_os("OUTCORE_TEST_PYTHON").expect("OUTCORE_TEST_PYTHON is not set: run tools/test");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/external_formats/early_deepseek.py");
    assert!(Command::new(python).arg(script).args(&paths).status().unwrap().success());

    let [later, early] = paths.map(|path| ModelFile::open(&path).unwrap());
    for (key, value) in later.settings().iter().filter(|(key, _)| key.starts_with("deepseek2.")) {
        assert_eq!(early.settings().get(key), Some(value), "{key}");
    }
    assert_eq!(early.tensors().len(), later.tensors().len());
    assert_eq!(early.tensor("blk.1.attn_v_b.weight").unwrap().kind, BlockType::Q8_0);
    for expected in later.tensors() {
        let name = &expected.name;
        let found = early.tensor(name).unwrap();
        assert_eq!([found.columns, found.rows, found.stack], [expected.columns, expected.rows, expected.stack]);
        // The weights are about an eighth, and Q8_0 is within a 254th of the largest.
        let tolerance = if name.starts_with("blk.1.") && name.ends_with("_b.weight") { 0.003 } else { 0.0 };
        let mut pairs = values(&early, name).into_iter().zip(values(&later, name));
        assert!(pairs.all(|(found, expected)| (found - expected).abs() <= tolerance), "{name}");
    }
}

#[test]
fn unequal_weights_of_yarn_leave_their_ratio_in_the_rotations() {
    let folder = edited("deepseek2", "config.json", |config| config["rope_parameters"]["mscale"] = json!(1.0));
    let file = ModelFile::open(folder.path()).unwrap();
    let factor = file.settings().float("deepseek2.rope.scaling.attn_factor").unwrap().unwrap();
    // transformers' `attention_scaling` for these settings.
    assert!((factor - 1.053_118).abs() < 1e-6, "{factor}");
}
