use std::fs::{self, File};
use std::time::SystemTime;

use outcore_formats::ModelFile;

use crate::{assert_message, assert_refused, bytes, copies, sample};

pub const SHARDS: [&str; 3] = ["split-00001-of-00003.gguf", "split-00002-of-00003.gguf", "split-00003-of-00003.gguf"];

#[test]
fn settings_of_every_type_are_read() {
    let file = ModelFile::open(&sample("small.gguf")).unwrap();
    let settings = file.settings();
    for kind in ["UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64"] {
        assert_eq!(settings.count(&format!("one.{kind}")).unwrap(), Some(7));
        assert_eq!(settings.integers(&format!("two.{kind}")).unwrap(), Some(vec![7, 0]));
    }
    assert_eq!(settings.float("one.FLOAT32").unwrap(), Some(0.5));
    assert_eq!(settings.float("one.FLOAT64").unwrap(), Some(0.25));
    assert_eq!(settings.flag("one.BOOL").unwrap(), Some(true));
    assert_eq!(settings.string("one.STRING").unwrap(), Some("café"));
    assert_eq!(settings.strings("two.STRING").unwrap().unwrap().iter().collect::<Vec<_>>(), ["café", ""]);
    assert_eq!(settings.count("absent").unwrap(), None);
    assert_message(settings.count("one.STRING").unwrap_err(), &["one.STRING", "whole number", "café"]);
}

#[test]
fn shards_read_as_one_file() {
    let (whole, split) =
        (ModelFile::open(&sample("small.gguf")).unwrap(), ModelFile::open(&sample(SHARDS[0])).unwrap());
    assert_eq!((split.paths().count(), split.tensors().len()), (3, 5));
    for tensor in whole.tensors() {
        assert_eq!(bytes(&whole, tensor), bytes(&split, split.tensor(&tensor.name).unwrap()));
    }
    assert!(split.settings().iter().all(|(key, _)| !key.starts_with("split.")));
    let stack = split.tensor("blk.0.ffn_up_exps.weight").unwrap();
    assert_eq!((stack.columns, stack.rows, stack.stack), (32, 3, 2));
}

#[test]
fn a_bad_shard_is_named() {
    let folder = copies(&SHARDS);
    let [first, second, third] = SHARDS.map(|name| folder.path().join(name));
    assert_refused(&second, &["shard 2 of 3", SHARDS[0]]);
    let whole = fs::read(&second).unwrap();
    fs::write(&second, &whole[..whole.len() - 40]).unwrap();
    assert_refused(&first, &[SHARDS[1], "cut short"]);
    fs::copy(third, &second).unwrap();
    assert_refused(&first, &[SHARDS[1], "shard 2 of 3"]);
    fs::remove_file(&second).unwrap();
    assert_refused(&first, &[SHARDS[1], "missing"]);
    let renamed = folder.path().join("model.gguf");
    fs::rename(&first, &renamed).unwrap();
    assert_refused(&renamed, &["first of 3 shards", "-00001-of-00003.gguf"]);
}

#[test]
fn what_the_package_writes_and_we_cannot_run_is_refused() {
    assert_refused(&sample("big-endian.gguf"), &["is big-endian"]);
    assert_refused(&sample("tq2_0.gguf"), &["TQ2_0", "Q8_0"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (folder, whole) = (copies(&[]), fs::read(sample("small.gguf")).unwrap());
    let path = folder.path().join("cut.gguf");
    for length in (4..whole.len()).step_by(3) {
        fs::write(&path, &whole[..length]).unwrap();
        assert_refused(&path, &["cut short", &format!("has {length} bytes")]);
    }
}

#[test]
fn impossible_tensors_are_refused() {
    const NAME: &[u8] = b"blk.0.attn_q.weight";
    let (folder, whole) = (copies(&[]), fs::read(sample("small.gguf")).unwrap());
    // After the name come the rank (4 bytes), two dimensions (8 each), the type (4) and the offset (8).
    let columns = whole.windows(NAME.len()).position(|window| window == NAME).unwrap() + NAME.len() + 4;
    let (rows, offset) = (columns + 8, columns + 20);
    let cases =
        [(rows, 1 << 60, "impossible"), (columns, 0, "impossible"), (offset, 0, "overlap"), (offset, 8, "aligned")];
    for (at, number, word) in cases {
        let mut changed = whole.clone();
        changed[at..at + 8].copy_from_slice(&u64::to_le_bytes(number));
        fs::write(folder.path().join("changed.gguf"), changed).unwrap();
        assert_refused(&folder.path().join("changed.gguf"), &["blk.0.attn_q.weight", word]);
    }
}

#[test]
fn a_file_that_changes_under_us_is_an_error() {
    let changes: [fn(File); 2] =
        [|file| file.set_len(100).unwrap(), |file| file.set_modified(SystemTime::UNIX_EPOCH).unwrap()];
    for change in changes {
        let folder = copies(&["small.gguf"]);
        let path = folder.path().join("small.gguf");
        let file = ModelFile::open(&path).unwrap();
        change(File::options().write(true).open(path).unwrap());
        let tensor = &file.tensors()[0];
        assert_message(
            file.read_rows(tensor, 0..1, &mut vec![0; tensor.row_bytes()]).unwrap_err(),
            &["small.gguf", "changed"],
        );
    }
}
