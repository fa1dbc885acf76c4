//! Reads a request's JSON, so that each complaint names its field. Null counts as absent, and unknown fields
//! are ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::Failure;

#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

pub(crate) type Read<T> = Result<T, Failure>;

/// A value takes about a hundred bytes once it is parsed, however short it is.
const MAX_VALUES: usize = 1 << 18;

/// The JSON of any route's body. Beyond [`MAX_VALUES`], a body may have an id for each position of the `context`.
pub(crate) fn parse(body: &[u8], context: usize) -> Read<Value> {
    let (mut values, mut quoted, mut escaped) = (0, false, false);
    for &byte in body {
        values += usize::from(!quoted && b",[{".contains(&byte));
        (quoted, escaped) = (quoted != (byte == b'"' && !escaped), byte == b'\\' && !escaped);
    }
    if values > MAX_VALUES + context {
        return Err(Failure::invalid("body", format_args!("it has over {} values; send less", MAX_VALUES + context)));
    }
    let malformed = |error| Failure::invalid("body", format_args!("not JSON of up to 127 levels: {error}"));
    outcore::parse_json(body).map_err(malformed)
}

impl<'a> Field<'a> {
    pub fn body(value: &'a Value) -> Read<Self> {
        Self { value, path: "body".into() }.object()?;
        Ok(Self { value, path: String::new() })
    }

    pub fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    /// The first of `keys` that is there, or else the first.
    pub fn any(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn fails(&self, message: impl Display) -> Failure {
        Failure::invalid(&self.path, message)
    }

    pub fn wants(&self, wanted: impl Display) -> Failure {
        let found = match self.value {
            Value::Null => return self.fails(format_args!("missing; give {wanted}")),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::String(text) if text.len() > 40 => "a string".into(),
            short => short.to_string(),
        };
        self.fails(format_args!("must be {wanted}, not {found}"))
    }

    pub fn optional<T>(&self, read: impl FnOnce(&Self) -> Read<T>) -> Read<Option<T>> {
        (!self.is_absent()).then(|| read(self)).transpose()
    }

    pub fn text(&self) -> Read<&'a str> {
        self.value.as_str().ok_or_else(|| self.wants("a string"))
    }

    pub fn text_or_empty(&self) -> Read<&'a str> {
        Ok(self.optional(Self::text)?.unwrap_or_default())
    }

    pub fn one_of(&self, words: &[&str]) -> Read<&'a str> {
        self.value.as_str().filter(|word| words.contains(word)).ok_or_else(|| self.wants(words.join(" or ")))
    }

    pub fn flag(&self, default: bool) -> Read<bool> {
        Ok(self.optional(|it| it.value.as_bool().ok_or_else(|| it.wants("true or false")))?.unwrap_or(default))
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Read<Option<f32>> {
        let wanted = || self.wants(format_args!("a number from {} to {}", range.start(), range.end()));
        self.optional(|it| Ok(it.value.as_f64().filter(|number| range.contains(number)).ok_or_else(wanted)? as f32))
    }

    /// Some languages write 5 as 5.0.
    pub fn whole(&self, range: RangeInclusive<i64>) -> Read<Option<i64>> {
        let wanted = || match (range.start(), *range.end()) {
            (least, i64::MAX) => self.wants(format_args!("a whole number from {least} up")),
            (least, most) => self.wants(format_args!("a whole number from {least} to {most}")),
        };
        let whole = self.value.as_i64().or(self.value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        self.optional(|_| whole.filter(|number| range.contains(number)).ok_or_else(wanted))
    }

    pub fn count(&self, least: u32, most: usize) -> Read<Option<usize>> {
        Ok(self.whole(least.into()..=most.try_into().unwrap_or(i64::MAX))?.map(|count| count as usize))
    }

    pub fn object(&self) -> Read<&'a Map<String, Value>> {
        self.value.as_object().ok_or_else(|| self.wants("an object"))
    }

    /// Itself, if it is an object or absent.
    pub fn section(self) -> Read<Self> {
        self.optional(Self::object)?;
        Ok(self)
    }

    /// One that is absent is empty.
    pub fn list(&self) -> Read<impl ExactSizeIterator<Item = Self> + use<'a>> {
        let (items, path) =
            (self.optional(|it| it.value.as_array().ok_or_else(|| it.wants("a list")))?, self.path.clone());
        let items = items.map_or(&[][..], |items| items).iter().enumerate();
        Ok(items.map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// The items of a list, which must be objects.
    pub fn objects(&self) -> Read<Vec<Self>> {
        self.list()?.map(|item| item.object().map(|_| item.clone())).collect()
    }
}
