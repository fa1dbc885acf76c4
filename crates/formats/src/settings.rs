//! A model's settings, under GGUF's keys.

use std::collections::BTreeMap;

use crate::{Array, Error, Strings, Value};

/// Values in the order of their keys. A typed getter gives `None` for an absent key, and an error for another type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings(BTreeMap<String, Value>);

impl Settings {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Returns the value that this one replaces.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    pub(crate) fn remove_prefix(&mut self, prefix: &str) {
        self.0.retain(|key, _| !key.starts_with(prefix));
    }

    pub fn string(&self, key: &str) -> Result<Option<&str>, Error> {
        self.typed(key, "a string", |value| match value {
            Value::String(text) => Some(text.as_str()),
            _ => None,
        })
    }

    /// Reads an integer of any width that is not negative.
    pub fn count(&self, key: &str) -> Result<Option<usize>, Error> {
        self.typed(key, "a whole number, 0 or more", |value| value.integer()?.try_into().ok())
    }

    /// As [`Self::count`], for a key that follows the architecture's name.
    pub(crate) fn architecture_count(&self, key: &str) -> Result<Option<usize>, Error> {
        self.count(&format!("{}.{key}", self.string("general.architecture")?.unwrap_or_default()))
    }

    /// Reads a finite number of any type.
    pub fn float(&self, key: &str) -> Result<Option<f32>, Error> {
        self.typed(key, "a finite number", |value| {
            let number = match *value {
                Value::F32(number) => number,
                Value::F64(number) => number as f32,
                _ => value.integer()? as f32,
            };
            number.is_finite().then_some(number)
        })
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.typed(key, "true or false", |value| match *value {
            Value::Bool(flag) => Some(flag),
            _ => None,
        })
    }

    pub fn strings(&self, key: &str) -> Result<Option<&Strings>, Error> {
        self.typed(key, "a list of strings", |value| match value {
            Value::Array(Array::String(items)) => Some(items),
            _ => None,
        })
    }

    /// Reads a list of integers of any width.
    pub fn integers(&self, key: &str) -> Result<Option<Vec<i64>>, Error> {
        self.typed(key, "a list of whole numbers", |value| match value {
            Value::Array(items) => items.integers(),
            _ => None,
        })
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &'static str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mismatch = |value: &Value| Error::Setting { key: key.into(), expected, found: value.to_string() };
        self.get(key).map(|value| convert(value).ok_or_else(|| mismatch(value))).transpose()
    }
}
