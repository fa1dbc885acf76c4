//! Whatever happens to a header, opening gives an error with a way out, or a view that can be read to its end.

use crate::common::mutation::{check, extreme_numbers};
use crate::copies;
use crate::gguf::SHARDS;

#[test]
fn gguf_headers() {
    for (names, victim) in [(&["small.gguf"][..], "small.gguf"), (&SHARDS, SHARDS[0]), (&SHARDS, SHARDS[1])] {
        let folder = copies(names);
        check(&folder.path().join(names[0]), &folder.path().join(victim), 1400, extreme_numbers());
    }
}
