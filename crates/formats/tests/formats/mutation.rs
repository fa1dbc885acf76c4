//! Whatever happens to a header, opening gives an error with a way out, or a view that can be read to its end.

use crate::common::folder::Folder;
use crate::common::mutation::{check, extreme_numbers};

fn digits() -> Vec<Vec<u8>> {
    ["0", "1", "3", "8", "99", "-", " ", "[]"].map(Vec::from).into()
}

#[test]
fn safetensors_headers_and_configs() {
    for victim in ["model.safetensors", "config.json"] {
        let folder = Folder::granite().save();
        check(folder.path(), &folder.path().join(victim), 800, [digits(), digits(), extreme_numbers()].concat());
    }
}

#[test]
fn gguf_headers() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = crate::gguf::write_granite(&folder);
    check(&path, &path, 1400, extreme_numbers());
}
