//! The files that users hand to commands: texts, messages and ids.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use outcore::parse_json;
use outcore_server::{SavedMessages, read_messages};
use serde::de::DeserializeOwned;

/// A million tokens take about 5 MiB as text, and 8 MiB as ids.
const MAX_MIB: u64 = 32;

/// A file's text, exactly as it is but for a byte order mark.
pub fn text(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(|error| unreadable(path.display(), error))?;
    read(file, path.display())
}

/// As [`text`], to the end of standard input.
pub fn standard_input() -> Result<String> {
    read(io::stdin(), "standard input")
}

fn read(source: impl Read, name: impl Display) -> Result<String> {
    let mut bytes = Vec::new();
    source.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes).map_err(|error| unreadable(&name, error))?;
    ensure!(
        bytes.len() as u64 <= MAX_MIB << 20,
        "{name} is larger than the limit of {MAX_MIB} MiB\n  give a part of it"
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{name} is not UTF-8 text\n  save it as UTF-8");
    Ok(text.into_owned())
}

fn unreadable(name: impl Display, error: io::Error) -> anyhow::Error {
    anyhow!("cannot read {name}: {error}\n  check the path")
}

pub fn json<T: DeserializeOwned>(path: &Path, way_out: &str) -> Result<T> {
    let parsed = parse_json(text(path)?.as_bytes()).and_then(serde_json::from_value);
    parsed.map_err(|error| anyhow!("{}: {error}\n  {way_out}", path.display()))
}

/// As the server reads a request's messages.
pub fn messages(path: &Path) -> Result<SavedMessages> {
    let way_out = r#"give a JSON list such as [{"role": "user", "content": "Hello"}]"#;
    read_messages(&json(path, way_out)?).map_err(|cause| anyhow!("{}: {cause}\n  {way_out}", path.display()))
}

/// Ids between white space or commas, and perhaps in brackets, as `tokenize` prints them.
pub fn ids(path: &Path) -> Result<Vec<u32>> {
    parse_ids(&text(path)?).map_err(|cause| {
        anyhow!("{}: {cause}\n  give whole numbers between spaces, commas or lines, or a JSON list", path.display())
    })
}

fn parse_ids(text: &str) -> Result<Vec<u32>, String> {
    let inside = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let lines_before = inside.and(text.find('[')).map_or(0, |at| text[..at].matches('\n').count());
    let mut ids = Vec::new();
    for (number, line) in (lines_before + 1..).zip(inside.unwrap_or(text).lines()) {
        for word in line.split(|each: char| each.is_whitespace() || each == ',').filter(|word| !word.is_empty()) {
            ids.push(
                word.parse().map_err(|_| {
                    format!("\"{:.24}\" on line {number} is not an id", word.escape_debug().to_string())
                })?,
            );
        }
    }
    if ids.is_empty() { Err("it has no ids".into()) } else { Ok(ids) }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::parse_ids;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ids_survive_any_separators(
            items in vec((any::<u32>(), select(&[" ", ",", ", ", "\t", "\n", "\r\n", "\r", ",\n\n"][..])), 1..20),
            bracketed: bool,
        ) {
            let list: String = items.iter().map(|(id, separator)| format!("{id}{separator}")).collect();
            let text = if bracketed { format!("\n[{list}]\r\n") } else { list };
            prop_assert_eq!(parse_ids(&text), Ok(items.iter().map(|&(id, _)| id).collect()));
        }
    }

    #[test]
    fn what_is_not_an_id_is_named_with_its_line() {
        for (text, word, line) in
            [("1\n-2", "-2", 2), ("\n\n[1,\n2.5]", "2.5", 4), ("4294967296", "4294967296", 1), ("[1, 2", "[1", 1)]
        {
            assert_eq!(parse_ids(text), Err(format!("\"{word}\" on line {line} is not an id")));
        }
        assert_eq!(parse_ids(" [ ] "), Err("it has no ids".into()));
    }
}
