//! The names of files.

use std::path::PathBuf;

/// In any folder, in any case and with any extension, these are devices. So are COM and LPT with a digit.
const DEVICES: [&str; 6] = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"];

/// Whether `name` means a file of just that name, in the folder that it is joined to.
pub fn is_file_name(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or_default().trim_end_matches(' ').to_ascii_uppercase();
    let is_digit = |rest: &str| rest.parse().is_ok_and(|digit: char| digit.is_ascii_digit() || "¹²³".contains(digit));
    let is_device =
        DEVICES.contains(&&*stem) || ["COM", "LPT"].iter().any(|port| stem.strip_prefix(port).is_some_and(is_digit));
    let is_reserved = |character: char| character < ' ' || r#"<>:"/\|?*"#.contains(character);
    // Windows drops dots and spaces at the end.
    !(name.is_empty() || is_device || name.contains(is_reserved) || name.ends_with(['.', ' ']))
}

/// The path that a C program means by these bytes, if they are UTF-8.
pub fn path_from_bytes(bytes: &[u8]) -> Option<PathBuf> {
    str::from_utf8(bytes).ok().map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_streams_and_names_that_windows_would_change_are_refused() {
        for name in
            ["nul", "Aux.gguf", "con .tar.gz", "COM1", "lpt².json", "a:b", "C:", r"..\a", "a.", ".. ", "a?", "a\n"]
        {
            assert!(!is_file_name(name), "{name}");
        }
        for name in ["config.json", "null", "COM10", "com", "a.nul", ".gitattributes"] {
            assert!(is_file_name(name), "{name}");
        }
    }
}
