//! Reads a request's JSON, so that each complaint names its field. Null counts as absent. Each read is recorded, so
//! that `api::unread` can judge the fields that are left.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;

use serde_json::{Map, Value};

use crate::error::Failure;

#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
    /// For the whole document, by each value's address.
    usages: Rc<RefCell<HashMap<*const Value, Usage>>>,
}

/// What a reader has done with a value. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Usage {
    Fetched,
    /// Some fields of this object were fetched, so the others are unread.
    Opened,
    /// All that it holds is accounted for.
    Whole,
    /// It was left out on purpose.
    Skipped,
}

pub(crate) type Read<T> = Result<T, Failure>;

/// A value takes about a hundred bytes once it is parsed, however short it is.
const MAX_VALUES: usize = 1 << 18;

/// Beyond [`MAX_VALUES`], a body may have an id for each position of the `context`.
pub(crate) fn check_values(body: &[u8], context: usize) -> Read<()> {
    let (mut values, mut quoted, mut escaped) = (0, false, false);
    for &byte in body {
        values += usize::from(!quoted && b",[{".contains(&byte));
        (quoted, escaped) = (quoted != (byte == b'"' && !escaped), byte == b'\\' && !escaped);
    }
    if values > MAX_VALUES + context {
        return Err(Failure::invalid("body", format_args!("it has over {} values; send less", MAX_VALUES + context)));
    }
    Ok(())
}

/// The JSON of any route's body.
pub(crate) fn parse(body: &[u8]) -> Read<Value> {
    let malformed = |error| Failure::invalid("body", format_args!("not JSON of up to 127 levels: {error}"));
    outcore::parse_json(body).map_err(malformed)
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, path: &str) -> Self {
        Self { value, path: path.into(), usages: Rc::default() }.record(Usage::Fetched).clone()
    }

    pub fn body(value: &'a Value) -> Read<Self> {
        Self::root(value, "body").object()?;
        Ok(Self::root(value, ""))
    }

    pub fn get(&self, key: &str) -> Self {
        if self.value.is_object() {
            self.record(Usage::Opened);
        }
        let field = self.peek(key);
        field.record(Usage::Fetched);
        field
    }

    /// A field that does not count as read.
    pub fn peek(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path), usages: self.usages.clone() }
    }

    /// The first of `keys` that is there, or else the first. It overrides the others.
    pub fn any(&self, keys: &[&str]) -> Self {
        let fields = keys.iter().map(|key| self.get(key));
        fields.reduce(|first, next| if first.is_absent() && !next.is_absent() { next } else { first }).expect("a key")
    }

    /// As [`Self::agreeing`], for this object's `keys`.
    pub fn agreed(&self, keys: &[&str]) -> Read<Self> {
        Self::agreeing(keys.iter().map(|key| self.get(key)))
    }

    /// One setting under several names: the first that is there, or else the first. Two that differ are refused.
    pub fn agreeing(fields: impl IntoIterator<Item = Self>) -> Read<Self> {
        let mut fields = fields.into_iter();
        let first = fields.next().expect("a setting has a name");
        fields.filter(|field| !field.is_absent()).try_fold(first, |kept, next| match kept.is_absent() {
            true => Ok(next),
            false if kept.equals(next.value) => Ok(kept),
            false => Err(kept.fails(format_args!("{} sets the same thing, and differs; give one of them", next.path))),
        })
    }

    /// The object under `key`, where chat completions nest what the other APIs have in this one.
    pub fn nested_or_self(&self, key: &str) -> Self {
        Some(self.get(key)).filter(|nested| !nested.is_absent()).unwrap_or_else(|| self.clone())
    }

    /// The value, all of which counts as read.
    pub fn use_all(&self) -> &'a Value {
        self.record(Usage::Whole).value
    }

    /// Leaves the value out, with a line in the log.
    pub fn skip(&self) {
        self.record(Usage::Skipped);
    }

    pub fn usage(&self) -> Option<Usage> {
        self.usages.borrow().get(&std::ptr::from_ref(self.value)).copied()
    }

    fn record(&self, usage: Usage) -> &Self {
        if !self.is_absent() {
            let mut usages = self.usages.borrow_mut();
            let recorded = usages.entry(self.value).or_insert(usage);
            *recorded = usage.max(*recorded);
        }
        self
    }

    /// Some languages write 1 as 1.0.
    pub fn equals(&self, other: &Value) -> bool {
        self.value == other || (other.is_number() && self.value.as_f64() == other.as_f64())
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
        let items = self.optional(|it| it.value.as_array().ok_or_else(|| it.wants("a list")))?;
        let Self { path, usages, .. } = self.clone();
        let items = items.map_or(&[][..], |items| items).iter().enumerate();
        Ok(items.map(move |(index, value)| Self { value, path: format!("{path}[{index}]"), usages: usages.clone() }))
    }

    /// The items of a list, which must be objects.
    pub fn objects(&self) -> Read<Vec<Self>> {
        self.list()?.map(|item| item.object().map(|_| item.clone())).collect()
    }
}
