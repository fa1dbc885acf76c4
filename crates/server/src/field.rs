//! Reads a request's JSON, so that each complaint names its field. Null counts as absent. Each read is recorded, so
//! that `api::unread` can judge the fields that are left.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;

use serde_json::{Map, Value};

use crate::error::{ApiError, ApiResult};

#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
    /// What has been read of the whole document, by each value's address.
    usages: Rc<RefCell<HashMap<*const Value, FieldUse>>>,
}

/// What a reader has done with a value. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FieldUse {
    Fetched,
    /// Some fields of this object were fetched, so the others are unread.
    Opened,
    /// All that the value holds is accounted for.
    Whole,
    /// The value was left out on purpose.
    Skipped,
}

/// The JSON of any route's body.
pub(crate) fn parse(body: &[u8]) -> ApiResult<Value> {
    let malformed = |error| ApiError::invalid("body", format_args!("not JSON of up to 127 levels: {error}"));
    outcore::parse_json(body).map_err(malformed)
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, path: &str) -> Self {
        Self { value, path: path.into(), usages: Rc::default() }.record(FieldUse::Fetched).clone()
    }

    pub fn body(value: &'a Value) -> ApiResult<Self> {
        Self::root(value, "body").object()?;
        Ok(Self::root(value, ""))
    }

    pub fn get(&self, key: &str) -> Self {
        if self.value.is_object() {
            self.record(FieldUse::Opened);
        }
        let field = self.peek(key);
        field.record(FieldUse::Fetched);
        field
    }

    /// The field under `key`, which is not recorded as read.
    pub fn peek(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path), usages: self.usages.clone() }
    }

    /// The field of the first of `keys` that is present, or else of the first key. That field overrides the others.
    pub fn any(&self, keys: &[&str]) -> Self {
        let fields = keys.iter().map(|key| self.get(key));
        fields.reduce(|first, next| if first.is_absent() && !next.is_absent() { next } else { first }).expect("a key")
    }

    /// As [`Self::agreeing`], for this object's `keys`.
    pub fn agreed(&self, keys: &[&str]) -> ApiResult<Self> {
        Self::agreeing(keys.iter().map(|key| self.get(key)))
    }

    /// One setting under several names: the first that is there, or else the first. Two that differ are refused.
    pub fn agreeing(fields: impl IntoIterator<Item = Self>) -> ApiResult<Self> {
        let mut fields = fields.into_iter();
        let first = fields.next().expect("a setting has a name");
        fields.filter(|field| !field.is_absent()).try_fold(first, |kept, next| match kept.is_absent() {
            true => Ok(next),
            false if kept.equals(next.value) => Ok(kept),
            false => {
                Err(kept.invalid(format_args!("{} sets the same thing, and differs; give one of them", next.path)))
            }
        })
    }

    /// The object under `key`, where chat completions nest what the other APIs have in this one.
    pub fn nested_or_self(&self, key: &str) -> Self {
        Some(self.get(key)).filter(|nested| !nested.is_absent()).unwrap_or_else(|| self.clone())
    }

    /// The value, all of which counts as read.
    pub fn use_all(&self) -> &'a Value {
        self.record(FieldUse::Whole).value
    }

    /// Leaves the value out, with a line in the log.
    pub fn skip(&self) {
        self.record(FieldUse::Skipped);
    }

    pub fn usage(&self) -> Option<FieldUse> {
        self.usages.borrow().get(&std::ptr::from_ref(self.value)).copied()
    }

    fn record(&self, usage: FieldUse) -> &Self {
        if !self.is_absent() {
            let mut usages = self.usages.borrow_mut();
            let recorded = usages.entry(self.value).or_insert(usage);
            *recorded = usage.max(*recorded);
        }
        self
    }

    /// Compares numbers by value, since some languages write 1 as 1.0.
    pub fn equals(&self, other: &Value) -> bool {
        self.value == other || (other.is_number() && self.value.as_f64() == other.as_f64())
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn invalid(&self, message: impl Display) -> ApiError {
        ApiError::invalid(&self.path, message)
    }

    pub fn expected(&self, wanted: impl Display) -> ApiError {
        let found = match self.value {
            Value::Null => return self.invalid(format_args!("missing; give {wanted}")),
            Value::Array(_) => "a list".into(),
            Value::Object(_) => "an object".into(),
            Value::String(text) if text.len() > 40 => "a string".into(),
            short => short.to_string(),
        };
        self.invalid(format_args!("must be {wanted}, not {found}"))
    }

    pub fn optional<T>(&self, read: impl FnOnce(&Self) -> ApiResult<T>) -> ApiResult<Option<T>> {
        (!self.is_absent()).then(|| read(self)).transpose()
    }

    pub fn text(&self) -> ApiResult<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn text_or_empty(&self) -> ApiResult<&'a str> {
        Ok(self.optional(Self::text)?.unwrap_or_default())
    }

    pub fn one_of(&self, words: &[&str]) -> ApiResult<&'a str> {
        self.value.as_str().filter(|word| words.contains(word)).ok_or_else(|| self.expected(words.join(" or ")))
    }

    pub fn flag(&self, default: bool) -> ApiResult<bool> {
        Ok(self.optional(|it| it.value.as_bool().ok_or_else(|| it.expected("true or false")))?.unwrap_or(default))
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> ApiResult<Option<f32>> {
        let wanted = || self.expected(format_args!("a number from {} to {}", range.start(), range.end()));
        self.optional(|it| Ok(it.value.as_f64().filter(|number| range.contains(number)).ok_or_else(wanted)? as f32))
    }

    /// An integer within `range`. Some languages write 5 as 5.0.
    pub fn integer(&self, range: RangeInclusive<i64>) -> ApiResult<Option<i64>> {
        let wanted = || match (range.start(), *range.end()) {
            (least, i64::MAX) => self.expected(format_args!("a whole number from {least} up")),
            (least, most) => self.expected(format_args!("a whole number from {least} to {most}")),
        };
        let integer = self.value.as_i64().or(self.value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64));
        self.optional(|_| integer.filter(|number| range.contains(number)).ok_or_else(wanted))
    }

    pub fn count(&self, least: u32, most: usize) -> ApiResult<Option<usize>> {
        Ok(self.integer(least.into()..=most.try_into().unwrap_or(i64::MAX))?.map(|count| count as usize))
    }

    pub fn object(&self) -> ApiResult<&'a Map<String, Value>> {
        self.value.as_object().ok_or_else(|| self.expected("an object"))
    }

    /// This field, which must be an object or absent.
    pub fn section(self) -> ApiResult<Self> {
        self.optional(Self::object)?;
        Ok(self)
    }

    /// The items of a list. An absent list is empty.
    pub fn list(&self) -> ApiResult<impl ExactSizeIterator<Item = Self> + use<'a>> {
        let items = self.optional(|it| it.value.as_array().ok_or_else(|| it.expected("a list")))?;
        let Self { path, usages, .. } = self.clone();
        let items = items.map_or(&[][..], |items| items).iter().enumerate();
        Ok(items.map(move |(index, value)| Self { value, path: format!("{path}[{index}]"), usages: usages.clone() }))
    }

    /// The items of a list, which must be objects.
    pub fn objects(&self) -> ApiResult<Vec<Self>> {
        self.list()?.map(|item| item.object().map(|_| item.clone())).collect()
    }
}
