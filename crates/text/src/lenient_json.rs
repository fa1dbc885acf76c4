//! JSON as programs really write it.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use serde_json::Value;

const LEADING: RangeInclusive<u32> = 0xd800..=0xdbff;
const TRAILING: RangeInclusive<u32> = 0xdc00..=0xdfff;
const REPLACEMENT: &[u8] = br"\ufffd";
const ESCAPE_BYTES: usize = REPLACEMENT.len();

/// Parses JSON that may start with a byte order mark, and reads half of a surrogate pair as U+FFFD. JavaScript writes
/// such a half when it cuts a string inside an emoji. The bytes are copied only if they have one.
pub fn parse_json(json: &[u8]) -> serde_json::Result<Value> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut repaired = Cow::Borrowed(json);
    let mut next = 0;
    while let Some(distance) = json.get(next..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        let start = next + distance;
        let end = start + ESCAPE_BYTES;
        next = if is_escape(&json[start..], LEADING) && is_escape(&json[end..], TRAILING) {
            end + ESCAPE_BYTES
        } else if is_escape(&json[start..], LEADING) || is_escape(&json[start..], TRAILING) {
            repaired.to_mut()[start..end].copy_from_slice(REPLACEMENT);
            end
        } else {
            // The escaped byte may be a backslash, which starts nothing.
            start + 2
        };
    }
    serde_json::from_slice(&repaired)
}

/// Whether `json` starts with the `\uXXXX` of one of these code units.
fn is_escape(json: &[u8], units: RangeInclusive<u32>) -> bool {
    let [b'\\', b'u', a, b, c, d, ..] = *json else { return false };
    let unit = [a, b, c, d].into_iter().try_fold(0, |unit, digit| Some(unit * 16 + char::from(digit).to_digit(16)?));
    unit.is_some_and(|unit| units.contains(&unit))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::parse_json;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn escapes_decode_as_lossy_utf16_does(
            units in vec(select(&[0xd83d_u16, 0xdbff, 0xde00, 0xdc00, 0xe9, 0x5c, 0x75, 0x64, 0x38][..]), 0..12),
            upper_case: bool,
        ) {
            let spell = |&unit: &u16| match unit {
                0x5c => r"\\".to_owned(),
                ..0x80 => char::from(unit as u8).to_string(),
                _ if upper_case => format!(r"\u{unit:04X}"),
                _ => format!(r"\u{unit:04x}"),
            };
            let json = format!("\"{}\"", units.iter().map(spell).collect::<String>());
            prop_assert_eq!(parse_json(json.as_bytes()).unwrap(), String::from_utf16_lossy(&units));
        }
    }

    #[test]
    fn an_escaped_backslash_starts_no_escape_and_a_cut_escape_is_an_error() {
        assert_eq!(parse_json(br#""\\ud83d""#).unwrap(), r"\ud83d");
        for cut in [r#""\"#, r#""\ud8"#, r#""\ud83d"#, r#""\ud83d\"#] {
            assert!(parse_json(cut.as_bytes()).is_err(), "{cut}");
        }
    }
}
