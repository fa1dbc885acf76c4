//! Typed reading of JSON settings, with errors that name the field.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::config::USE_ANOTHER;
use crate::Error;

/// A JSON object, in which null is the same as absent.
pub(super) struct Fields {
    pub path: PathBuf,
    pub map: Map<String, Json>,
}

impl Fields {
    pub fn has(&self, name: &str) -> bool {
        self.map.get(name).is_some_and(|value| !value.is_null())
    }

    /// An object within this one, which is empty if it is absent.
    pub fn object(&self, name: &str) -> Result<Self, Error> {
        Ok(Self { path: self.path.clone(), map: self.optional(name)?.unwrap_or_default() })
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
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
