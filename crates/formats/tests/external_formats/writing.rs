use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::symlink;
use std::path::Path;

use outcore_formats::{BlockType, Error, IfExists, ModelFile, QUANTIZE_TYPES, Settings, Strings, write_quantized};

use crate::gguf::SHARDS;
use crate::{assert_message, assert_refused, copies, oracle, sample, values};

fn write(model: &Path, kind: BlockType, out: &Path) -> Result<BTreeMap<BlockType, usize>, Error> {
    let mut extra = Settings::new();
    extra.insert("tokenizer.ggml.tokens", Strings::from_iter(["a", "é"]));
    let mut last = (0, 1);
    let others =
        write_quantized(&ModelFile::open(model)?, &extra, kind, out, IfExists::Replace, &mut |done, total| {
            assert!(done > last.0);
            last = (done, total);
            ControlFlow::Continue(())
        })?;
    assert_eq!(last.0, last.1);
    Ok(others)
}

#[test]
fn the_package_reads_what_we_write() {
    let (folder, source) = (copies(&[]), sample("small.gguf"));
    let (out, merged) = (folder.path().join("out.gguf"), folder.path().join("merged.gguf"));
    for kind in QUANTIZE_TYPES {
        write(&source, kind, &out).unwrap();
        oracle(&["compare".as_ref(), source.as_ref(), out.as_ref(), kind.to_string().as_ref()]);
        write(&sample(SHARDS[0]), kind, &merged).unwrap();
        assert_eq!(fs::read(&out).unwrap(), fs::read(&merged).unwrap());
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn matrices_of_other_types_are_counted() {
    use BlockType::{F16, Q4_0, Q4_K, Q5_0};
    let folder = copies(&[]);
    let others = |kind| Vec::from_iter(write(&sample("small.gguf"), kind, &folder.path().join("out.gguf")).unwrap());
    assert_eq!([others(F16), others(Q4_0), others(Q4_K)], [vec![], vec![(F16, 1)], vec![(F16, 1), (Q5_0, 2)]]);
}

#[test]
fn a_write_that_stops_leaves_the_folder_as_it_was() {
    let folder = copies(&[]);
    let out = folder.path().join("out.gguf");
    fs::write(&out, "earlier").unwrap();
    let model = ModelFile::open(&sample("small.gguf")).unwrap();
    for at_end in [false, true] {
        let stop = &mut |done, total| {
            if (done == total) == at_end { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let stopped = write_quantized(&model, &Settings::new(), BlockType::F16, &out, IfExists::Replace, stop);
        assert!(matches!(stopped, Err(Error::Interrupted)));
    }
    assert_message(write(&sample("huge-value.gguf"), BlockType::F16, &out).unwrap_err(), &["matrix", "1000000"]);
    assert_message(write(&sample("small.gguf"), BlockType::Q2_K, &out).unwrap_err(), &["Q2_K", "Q4_0"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(fs::read(&out).unwrap(), b"earlier");
}

#[test]
fn bad_destinations_are_refused() {
    let folder = copies(&SHARDS);
    let refusal =
        |out: &str| write(&folder.path().join(SHARDS[0]), BlockType::F16, &folder.path().join(out)).unwrap_err();
    assert_message(refusal(&format!("./{}", SHARDS[2])), &["being read"]);
    assert_message(refusal("."), &["not a regular file"]);
    assert_message(refusal("absent/out.gguf"), &["cannot write", "absent/out.gguf"]);

    let folder = crate::common::folder::Folder::granite().save();
    assert_message(
        write(folder.path(), BlockType::F16, &folder.path().join("config.json")).unwrap_err(),
        &["being read"],
    );
}

#[test]
fn nothing_is_replaced_unless_that_is_asked_for() {
    let (folder, model) = (copies(&[]), ModelFile::open(&sample("small.gguf")).unwrap());
    let [file, link, dangling, late] = ["file", "link", "dangling", "late"].map(|name| folder.path().join(name));
    fs::write(&file, "earlier").unwrap();
    symlink(&file, &link).unwrap();
    symlink("absent", &dangling).unwrap();
    for out in [&file, &link, &dangling, &late] {
        let appear = &mut |_, _| {
            fs::write(&late, "earlier").unwrap();
            ControlFlow::Continue(())
        };
        let refused = write_quantized(&model, &Settings::new(), BlockType::F16, out, IfExists::Refuse, appear);
        assert_message(refused.unwrap_err(), &["already exists", "--force"]);
    }
    write(&sample("small.gguf"), BlockType::F16, &link).unwrap();
    assert!(!link.is_symlink() && dangling.is_symlink());
    assert_eq!([file, late].map(|path| fs::read_to_string(path).unwrap()), ["earlier"; 2]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
}

#[test]
fn a_table_of_indices_reads_as_floats_and_is_written_as_it_was() {
    let folder = copies(&[]);
    let out = folder.path().join("out.gguf");
    write(&sample("indices.gguf"), BlockType::Q8_0, &out).unwrap();
    oracle(&["same".as_ref(), sample("indices.gguf").as_ref(), out.as_ref()]);
    let table = values(&ModelFile::open(&out).unwrap(), "blk.0.ffn_gate_tid2eid.weight");
    assert_eq!(table, [0.0, 255.0, -1.0, 16_777_216.0]);
    assert_message(write(&sample("huge-index.gguf"), BlockType::Q8_0, &out).unwrap_err(), &["16777217"]);
    assert_refused(&sample("i32.gguf"), &["matrix", "I32"]);
}
