//! A Jinja template that behaves as it does in transformers.

use std::error::Error as _;

use minijinja::filters::length;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};
use regex::Regex;

use crate::{Error, python_json};

/// Instructions for one rendering. Real templates take about a hundred for each message.
const FUEL: u64 = 20_000_000;
/// The longest real templates have about 20 KiB.
const MAX_SOURCE_KIB: usize = 1024;
const NAME: &str = "template";

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub(crate) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn compile(source: &str) -> Result<Self, Error> {
        if source.len() > MAX_SOURCE_KIB << 10 {
            return Err(Error::Template(format!("it is larger than the limit of {MAX_SOURCE_KIB} KiB")));
        }
        if source.trim().is_empty() {
            return Err(Error::Template("it is empty".into()));
        }
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        environment.add_filter("length", |value: &Value| if value.is_undefined() { Ok(0) } else { length(value) });
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Templates ask this of `tools`, which may be none. Python says no, and minijinja would say yes.
        environment.add_test("iterable", |value: &Value| value.kind() != ValueKind::None && value.try_iter().is_ok());

        // `generation` blocks only mark text for training. Jinja reads every line ending as a newline.
        let generation = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
        let source = generation.replace_all(source, "${1}${2}with${3}").replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME).and_then(|template| template.render(variables)).map_err(explain)
    }
}

fn explain(error: minijinja::Error) -> Error {
    match error.source().and_then(|source| source.downcast_ref()) {
        Some(Raised(reason)) => Error::Refused(reason.clone()),
        None if error.kind() == ErrorKind::OutOfFuel => Error::Template(format!("it did not end within {FUEL} steps")),
        None => Error::Template(error.to_string()),
    }
}

fn raise_exception(reason: String) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(reason)))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
