//! Typed reading of JSON settings, with errors that name the field.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::config::USE_ANOTHER;
use crate::{Error, JsonKeys, KeyLog};

/// A JSON object, in which null is the same as absent.
pub(super) struct Fields {
    pub path: PathBuf,
    pub map: Map<String, Json>,
    /// The fields whose values have been asked for.
    pub read: KeyLog,
}

impl Fields {
    pub fn new(path: &Path, map: Map<String, Json>) -> Self {
        Self { path: path.into(), map, read: KeyLog::default() }
    }

    /// The fields that nothing has read, and that may change the results.
    pub fn unread(&self, keys: JsonKeys) -> impl Iterator<Item = (&str, &Json)> {
        let fields = self.map.iter().map(|(name, value)| (name.as_str(), value));
        fields.filter(move |(name, value)| !self.read.contains(name) && keys.refuses(name, value))
    }

    /// Refuses the first of [`Self::unread`].
    pub fn refuse_unread(&self, keys: JsonKeys) -> Result<(), Error> {
        let Some((name, value)) = self.unread(keys).next() else { return Ok(()) };
        let value: String = value.to_string().chars().take(80).collect();
        let cause = format!("{name} is {value}, and outcore does not apply this setting to such a model");
        Err(Error::refused(&self.path, cause, "use another model, or remove the setting if it changes nothing"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.map.get(name).is_some_and(|value| !value.is_null())
    }

    /// An object within this one, which is empty if it is absent.
    pub fn object(&self, name: &str) -> Result<Self, Error> {
        Ok(Self::new(&self.path, self.optional(name)?.unwrap_or_default()))
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        self.read.note(name);
        let value = self.map.get(name).filter(|value| !value.is_null());
        value.map(|value| T::deserialize(value).map_err(|error| self.wrong(name, error))).transpose()
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| self.wrong(name, "it is missing"))
    }

    pub fn wrong(&self, name: &str, why: impl std::fmt::Display) -> Error {
        Error::refused(&self.path, format!("{name} is not usable: {why}"), "correct it, or download the file again")
    }

    /// Refuses a field that is present with another value than the one that outcore implements.
    pub fn expect(&self, name: &str, supported: Json) -> Result<(), Error> {
        let same = |value: &Json| *value == supported || value.as_f64().is_some_and(|n| Some(n) == supported.as_f64());
        match self.optional::<Json>(name)? {
            Some(value) if !same(&value) => {
                let cause = format!("{name} is {value}, and outcore supports only {supported}");
                Err(Error::refused(&self.path, cause, USE_ANOTHER))
            }
            _ => Ok(()),
        }
    }
}
