//! The `tojson` filter, which must give the bytes of Python's `json.dumps`: models were trained on those.

use std::fmt::Write;

use minijinja::value::{Kwargs, ViaDeserialize};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    ascii_only: bool,
}

pub(crate) fn tojson(value: ViaDeserialize<Value>, options: Kwargs) -> Result<String, Error> {
    let ViaDeserialize(mut value) = value;
    let indent: Option<usize> = options.get("indent")?;
    if indent > Some(MAX_INDENT) {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson indents by at most {MAX_INDENT}")));
    }
    let (between_items, after_key) = match options.get::<Option<ViaDeserialize<_>>>("separators")? {
        Some(ViaDeserialize(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii_only = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut out = String::new();
    Style { indent, between_items, after_key, ascii_only }.value(&mut out, &value, 0)?;
    Ok(out)
}

/// With Python's defaults, but for its escapes of all that is not ASCII.
pub(crate) fn dumps(value: &Value) -> String {
    let mut out = String::new();
    let style = Style { indent: None, between_items: ", ".into(), after_key: ": ".into(), ascii_only: false };
    style.value(&mut out, value, 0).expect("a string takes all that is written");
    out
}

impl Style {
    fn value(&self, out: &mut String, value: &Value, depth: usize) -> std::fmt::Result {
        match value {
            Value::Array(items) => self.list(out, ['[', ']'], items.iter().map(|item| (None, item)).collect(), depth),
            Value::Object(entries) => {
                self.list(out, ['{', '}'], entries.iter().map(|(key, item)| (Some(&**key), item)).collect(), depth)
            }
            Value::String(text) => self.string(out, text),
            Value::Number(number) if number.is_f64() => float(out, number.as_f64().unwrap_or_default()),
            other => write!(out, "{other}"),
        }
    }

    fn list(
        &self,
        out: &mut String,
        [open, close]: [char; 2],
        items: Vec<(Option<&str>, &Value)>,
        depth: usize,
    ) -> std::fmt::Result {
        let line = |depth: usize| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth)));
        out.push(open);
        for (index, (key, item)) in items.iter().enumerate() {
            out.extend((index > 0).then_some(&*self.between_items));
            out.extend(line(depth + 1));
            if let Some(key) = key {
                self.string(out, key)?;
                out.push_str(&self.after_key);
            }
            self.value(out, item, depth + 1)?;
        }
        out.extend(line(depth).filter(|_| !items.is_empty()));
        out.write_char(close)
    }

    fn string(&self, out: &mut String, text: &str) -> std::fmt::Result {
        for character in Value::from(text).to_string().chars() {
            if self.ascii_only && character > '~' {
                character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
            } else {
                out.push(character);
            }
        }
        Ok(())
    }
}

/// Rust and Python turn to exponents at the same sizes, but Python's have a sign and at least two digits.
fn float(out: &mut String, number: f64) -> std::fmt::Result {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => write!(out, "{digits}e{exponent:+03}"),
        None => out.write_str(&text),
    }
}
