//! Values as Python writes them, with `json.dumps` and with `str`. Models were trained on those bytes.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use minijinja::value::{Kwargs, ValueKind, ViaDeserialize};
use minijinja::{Error, ErrorKind, Value};
use regex::Regex;

const MAX_INDENT: usize = 64;
/// Twice what a request's JSON may have.
const MAX_DEPTH: usize = 256;

struct Writer {
    /// Whether to write Python's own notation, and not JSON.
    is_repr: bool,
    indent: Option<usize>,
    between_items: String,
    after_key: String,
    ascii_only: bool,
    sorts_keys: bool,
    text: String,
    max_bytes: usize,
}

/// The `tojson` filter of transformers.
pub(crate) fn tojson(
    value: &Value,
    ascii_only: Option<bool>,
    options: &Kwargs,
    max_bytes: usize,
) -> Result<String, Error> {
    let mut writer = Writer::json(max_bytes);
    writer.indent = options.get("indent")?;
    if writer.indent > Some(MAX_INDENT) {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson indents by at most {MAX_INDENT}")));
    }
    match options.get::<Option<ViaDeserialize<_>>>("separators")? {
        Some(ViaDeserialize(separators)) => (writer.between_items, writer.after_key) = separators,
        None if writer.indent.is_some() => writer.between_items = ",".into(),
        None => {}
    }
    writer.ascii_only = options.get::<Option<bool>>("ensure_ascii")?.or(ascii_only) == Some(true);
    writer.sorts_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    writer.finish(value)
}

/// `json.dumps` with Python's defaults, but for its escapes of all that is not ASCII.
pub(crate) fn dumps(value: &serde_json::Value) -> String {
    Writer::json(usize::MAX).finish(&Value::from_serialize(value)).unwrap_or_else(|_| value.to_string())
}

/// As [`dumps`], for a template's value.
pub(crate) fn json_of(value: &Value, max_bytes: usize) -> Result<String, Error> {
    Writer::json(max_bytes).finish(value)
}

/// Python's `str`, as a string value.
pub(crate) fn str_of(value: &Value, max_bytes: usize) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => Writer { is_repr: true, ..Writer::json(max_bytes) }.finish(value).map(Value::from),
    }
}

impl Write for Writer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.text.len() + text.len() > self.max_bytes {
            return Err(fmt::Error);
        }
        self.text.write_str(text)
    }
}

impl Writer {
    fn json(max_bytes: usize) -> Self {
        Self {
            is_repr: false,
            indent: None,
            between_items: ", ".into(),
            after_key: ": ".into(),
            ascii_only: false,
            sorts_keys: false,
            text: String::new(),
            max_bytes,
        }
    }

    fn finish(mut self, value: &Value) -> Result<String, Error> {
        let too_large = format!("a value is past the limit of {} bytes or {MAX_DEPTH} levels", self.max_bytes);
        self.value(value, 0).map(|()| self.text).map_err(|_| Error::new(ErrorKind::InvalidOperation, too_large))
    }

    fn value(&mut self, value: &Value, depth: usize) -> fmt::Result {
        let items = || value.try_iter().into_iter().flatten();
        match value.kind() {
            _ if depth > MAX_DEPTH => Err(fmt::Error),
            ValueKind::Seq | ValueKind::Iterable => self.list(['[', ']'], items().map(|item| (None, item)), depth),
            ValueKind::Map => {
                let mut keys: Vec<Value> = items().collect();
                if self.sorts_keys {
                    keys.sort();
                }
                let entries = keys.into_iter().map(|key| (Some(key.clone()), value.get_item(&key).unwrap_or_default()));
                self.list(['{', '}'], entries, depth)
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Number if !value.is_integer() => self.float(value.clone().try_into().unwrap_or_default()),
            ValueKind::Bool if !self.is_repr => write!(self, "{}", value.is_true()),
            ValueKind::None | ValueKind::Undefined if !self.is_repr => self.write_str("null"),
            _ => write!(self, "{value}"),
        }
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        entries: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> fmt::Result {
        self.write_char(open)?;
        let mut is_empty = true;
        for (key, item) in entries {
            self.text += if is_empty { "" } else { &self.between_items };
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                let is_quoted = self.is_repr || key.kind() == ValueKind::String;
                let quote = if is_quoted { "" } else { "\"" };
                self.text += quote;
                self.value(&key, depth + 1)?;
                self.text.extend([quote, &self.after_key]);
            }
            self.value(&item, depth + 1)?;
            is_empty = false;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.write_char(close)
    }

    fn new_line(&mut self, depth: usize) -> fmt::Result {
        self.indent.map_or(Ok(()), |width| write!(self, "\n{:1$}", "", width * depth))
    }

    fn string(&mut self, text: &str) -> fmt::Result {
        let quote = if self.is_repr && (!text.contains('\'') || text.contains('"')) { '\'' } else { '"' };
        self.write_char(quote)?;
        for character in text.chars() {
            let code = u32::from(character);
            match character {
                _ if character == quote || character == '\\' => write!(self, "\\{character}"),
                ' '..='~' => self.write_char(character),
                '\n' => self.write_str("\\n"),
                '\r' => self.write_str("\\r"),
                '\t' => self.write_str("\\t"),
                _ if self.is_repr => match code {
                    _ if is_printable(character) => self.write_char(character),
                    ..0x100 => write!(self, "\\x{code:02x}"),
                    0x100..0x10000 => write!(self, "\\u{code:04x}"),
                    _ => write!(self, "\\U{code:08x}"),
                },
                '\u{8}' => self.write_str("\\b"),
                '\u{c}' => self.write_str("\\f"),
                _ if character < ' ' || self.ascii_only => {
                    character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self, "\\u{unit:04x}"))
                }
                _ => self.write_char(character),
            }?;
        }
        self.write_char(quote)
    }

    /// Rust and Python turn to exponents at the same sizes, but Python's have a sign and at least two digits.
    fn float(&mut self, number: f64) -> fmt::Result {
        let text = format!("{number:?}");
        match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
            Some((digits, exponent)) => write!(self, "{digits}e{exponent:+03}"),
            None => self.write_str(&text),
        }
    }
}

/// `str.isprintable` as in Python, but for the last two planes. A prompt takes stand-ins for its users' characters from
/// those.
fn is_printable(character: char) -> bool {
    static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\pC\pZ]").expect("the pattern is valid"));
    character >= '\u{f0000}' || !UNPRINTABLE.is_match(character.encode_utf8(&mut [0; 4]))
}
