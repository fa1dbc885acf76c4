//! GGUF files that our own writer makes, and files that are no GGUF.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::PathBuf;

use outcore_formats::{BlockType, IfExists, ModelFile, Settings, write_quantized};
use tempfile::TempDir;

use crate::common::folder::Folder;
use crate::common::{assert_refused, values};

pub fn write_granite(folder: &TempDir) -> PathBuf {
    let source = Folder::granite().save();
    let model = ModelFile::open(source.path()).unwrap();
    let path = folder.path().join("model.gguf");
    write_quantized(&model, &Settings::new(), BlockType::F16, &path, IfExists::Refuse, &mut |_, _| Continue(()))
        .unwrap();
    path
}

#[test]
fn a_written_file_has_the_tensors_of_its_source() {
    let source = Folder::granite().save();
    let source = ModelFile::open(source.path()).unwrap();
    let folder = TempDir::new().unwrap();
    let written = ModelFile::open(&write_granite(&folder)).unwrap();
    assert_eq!(written.tensors().len(), source.tensors().len());
    for tensor in source.tensors() {
        assert_eq!(values(&written, &tensor.name), values(&source, &tensor.name), "{}", tensor.name);
    }
}

#[test]
fn foreign_files_are_told_apart() {
    let folder = TempDir::new().unwrap();
    let cases: [(&str, &[u8], &str); 6] = [
        ("empty.gguf", b"", "empty"),
        ("page.gguf", b"<!DOCTYPE html>", "not a GGUF file"),
        ("pointer.gguf", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("old.gguf", b"GGUF\x01\0\0\0\0\0\0\0\0\0\0\0", "version 1"),
        ("counts.gguf", b"GGUF\x03\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0", "the limit"),
        ("model.safetensors", b"\x02\0\0\0\0\0\0\0{}", "name the folder"),
    ];
    for (name, contents, word) in cases {
        fs::write(folder.path().join(name), contents).unwrap();
        assert_refused(&folder.path().join(name), &[name, word]);
    }
    assert_refused(&folder.path().join("absent.gguf"), &["absent.gguf", "cannot read"]);
    assert_refused(folder.path(), &["config.json"]);
}
