//! The kernel's text files that have a key and a value on each line.

use std::fmt::Display;
use std::fs;

use crate::Bytes;

/// The status file of a process, by its id or as `self`.
pub fn status(process: impl Display) -> Option<String> {
    fs::read_to_string(format!("/proc/{process}/status")).ok()
}

/// The word after `key`, on the line that starts with `key`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&word| word == key).and(words.next()))
}

pub fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.parse().ok()
}

pub fn kibibytes(text: &str, key: &str) -> Option<Bytes> {
    number(text, key).map(|count| Bytes(count << 10))
}
