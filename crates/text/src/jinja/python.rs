//! The operators, filters, tests and methods in which minijinja differs from Python's Jinja, or could build too much.

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value, filters};
use minijinja_contrib::pycompat;

use super::meter::Meter;
use crate::python_json::{json_of, str_of, tojson};

/// The filters that stand for `+`, `~` and `*`, and that follows a slice.
pub(super) const ADD: &str = "_add";
pub(super) const CONCAT: &str = "_concat";
pub(super) const MULTIPLY: &str = "_multiply";
pub(super) const SLICED: &str = "_sliced";

/// minijinja looks for a method among a map's keys first, and a tool may well have a parameter named `items`.
const MAP_METHODS: [&str; 4] = [".items", ".keys", ".values", ".get"];

pub(super) fn method_name(name: &str) -> &str {
    MAP_METHODS.into_iter().find(|own| own[1..] == *name).unwrap_or(name)
}

type Outcome = Result<Value, Error>;
type Operator = fn(&Meter, &Value, &Value) -> Outcome;

pub(super) fn environment<'source>(meter: &Meter) -> Environment<'source> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    let operators: [(_, Operator); 3] = [(ADD, add), (CONCAT, concat), (MULTIPLY, multiply)];
    for (name, operator) in operators {
        let meter = meter.clone();
        environment.add_filter(name, move |left: &Value, right: &Value| operator(&meter, left, right));
    }
    let own = meter.clone();
    environment.add_filter(SLICED, move |slice: &Value| match slice.kind() {
        ValueKind::Iterable => own.count(&slice.try_iter()?.collect()),
        _ => own.count(slice),
    });
    let own = meter.clone();
    environment.set_unknown_method_callback(move |state, value, name, rest| method(&own, state, value, name, rest));
    add_text_filters(&mut environment, meter);

    let max_bytes = meter.max_bytes;
    environment.add_filter("tojson", move |value: &Value, ascii_only: Option<bool>, options: Kwargs| {
        tojson(value, ascii_only, &options, max_bytes)
    });
    // A schema may be `true`, and any part of one may be missing.
    let as_map = |value: &Value| if value.kind() == ValueKind::Map { value.clone() } else { empty_map() };
    environment.add_filter("items", move |value: &Value| filters::items(&as_map(value)));
    environment
        .add_filter("dictsort", move |value: &Value, options: Kwargs| filters::dictsort(&as_map(value), options));
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| if is_missing(value) { Ok(0) } else { filters::length(value) });
    }
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
    environment
}

/// Filters that take Python's `str` of their value, and those whose arguments multiply its size.
fn add_text_filters(environment: &mut Environment, meter: &Meter) {
    let of_text = [
        ("string", Value::from_function(filters::string)),
        ("safe", Value::from_function(filters::safe)),
        ("upper", Value::from_function(filters::upper)),
        ("lower", Value::from_function(filters::lower)),
        ("title", Value::from_function(filters::title)),
        ("capitalize", Value::from_function(filters::capitalize)),
        ("replace", Value::from_function(filters::replace)),
        ("indent", Value::from_function(filters::indent)),
        ("format", Value::from_function(filters::format)),
        ("trim", Value::from_function(|text: &str, only: Option<&str>| strip(text, "strip", only).to_owned())),
    ];
    for (name, filter) in of_text {
        let meter = meter.clone();
        environment.add_filter(name, move |state: &State, value: &Value, rest: Rest<Value>| {
            let text = str_of(value, meter.max_bytes)?;
            meter.check(growth(name, text.as_str().unwrap_or_default(), &rest))?;
            filter.call(state, &[&[text], &rest[..]].concat())
        });
    }
    let meter = meter.clone();
    environment.add_filter("join", move |items: &Value, between: Option<&str>, options: Kwargs| {
        let between = options.get::<Option<&str>>("d")?.or(between).unwrap_or_default();
        join(&meter, items, between, options.get("attribute")?)
    });
}

/// At most how many bytes a filter or a method adds to `text`.
fn growth(name: &str, text: &str, arguments: &[Value]) -> usize {
    match (name, arguments) {
        ("replace", [old, new, ..]) => {
            text.matches(old.as_str().unwrap_or_default()).count().saturating_mul(new.as_str().map_or(0, str::len))
        }
        ("indent", [width, ..]) => {
            let width = width.as_usize().or_else(|| width.get_attr("width").ok()?.as_usize());
            text.lines().count().max(1).saturating_mul(width.unwrap_or(0))
        }
        _ => 0,
    }
}

fn is_missing(value: &Value) -> bool {
    value.is_undefined() || value.is_none()
}

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

fn empty_map() -> Value {
    std::iter::empty::<(Value, Value)>().collect()
}

/// Python would refuse a string and another value, as gpt-oss's template adds them for an enum's default.
fn add(meter: &Meter, left: &Value, right: &Value) -> Outcome {
    if is_list(left) && is_list(right) {
        meter.check((left.len().unwrap_or(0) + right.len().unwrap_or(0)) * size_of::<Value>())?;
        return Ok(left.try_iter()?.chain(right.try_iter()?).collect());
    } else if left.as_str().or(right.as_str()).is_none() {
        return arithmetic("+", left, right, i128::checked_add, |left, right| left + right);
    }
    let as_text = |value: &Value| match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.clone()),
        _ => json_of(value, meter.max_bytes).map(Value::from),
    };
    concat(meter, &as_text(left)?, &as_text(right)?)
}

fn concat(meter: &Meter, left: &Value, right: &Value) -> Outcome {
    let texts = [str_of(left, meter.max_bytes)?, str_of(right, meter.max_bytes)?];
    let texts = texts.each_ref().map(|text| text.as_str().unwrap_or_default());
    meter.check(texts[0].len() + texts[1].len())?;
    Ok(texts.concat().into())
}

fn multiply(meter: &Meter, left: &Value, right: &Value) -> Outcome {
    let (repeated, count) = if left.is_number() { (right, left) } else { (left, right) };
    let count = count.as_i64().map(|count| usize::try_from(count).unwrap_or(0));
    match (repeated.as_str(), count) {
        (Some(text), Some(count)) => meter.check(text.len().saturating_mul(count)).map(|()| text.repeat(count).into()),
        (None, Some(count)) if is_list(repeated) => {
            let items: Vec<Value> = repeated.try_iter()?.collect();
            meter.check(size_of_val(&items[..]).saturating_mul(count))?;
            Ok(items.iter().cycle().take(items.len() * count).cloned().collect())
        }
        _ => arithmetic("*", left, right, i128::checked_mul, |left, right| left * right),
    }
}

fn arithmetic(
    sign: &str,
    left: &Value,
    right: &Value,
    of_integers: fn(i128, i128) -> Option<i128>,
    of_floats: fn(f64, f64) -> f64,
) -> Outcome {
    let number =
        |value: &Value| if value.kind() == ValueKind::Bool { u8::from(value.is_true()).into() } else { value.clone() };
    let [first, second]: [Value; 2] = [left, right].map(number);
    let result = if first.is_integer() && second.is_integer() {
        let whole = of_integers(first.try_into()?, second.try_into()?);
        whole.map(|whole| i64::try_from(whole).map_or(whole.into(), Value::from))
    } else {
        f64::try_from(first).ok().zip(f64::try_from(second).ok()).map(|(first, second)| of_floats(first, second).into())
    };
    let impossible = || format!("cannot compute {} {sign} {}", left.kind(), right.kind());
    result.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, impossible()))
}

fn join(meter: &Meter, items: &Value, between: &str, attribute: Option<&str>) -> Outcome {
    let mut joined = String::new();
    for (index, item) in items.try_iter()?.enumerate() {
        let item = attribute.map_or(Ok(item.clone()), |attribute| item.get_attr(attribute))?;
        let text = str_of(&item, meter.max_bytes)?;
        joined.extend([if index > 0 { between } else { "" }, text.as_str().unwrap_or_default()]);
        meter.check(joined.len())?;
    }
    Ok(joined.into())
}

/// Strips as Python's method of that `name`. For Python, the four separators of ASCII are white space too.
fn strip<'a>(text: &'a str, name: &str, only: Option<&str>) -> &'a str {
    let goes = |it: char| only.map_or(it.is_whitespace() || ('\x1c'..='\x1f').contains(&it), |only| only.contains(it));
    match name {
        "lstrip" => text.trim_start_matches(goes),
        "rstrip" => text.trim_end_matches(goes),
        _ => text.trim_matches(goes),
    }
}

fn method(meter: &Meter, state: &State, value: &Value, name: &str, arguments: &[Value]) -> Outcome {
    let Some(text) = value.as_str() else {
        let is_schema_without_keys = name.starts_with('.') && (is_missing(value) || value.kind() == ValueKind::Bool);
        let value = if is_schema_without_keys { &empty_map() } else { value };
        return pycompat::unknown_method_callback(state, value, name.trim_start_matches('.'), arguments);
    };
    meter.check(growth(name, text, arguments))?;
    match (name, arguments.first().and_then(Value::as_str)) {
        ("strip" | "lstrip" | "rstrip", only) => Ok(strip(text, name, only).into()),
        ("removeprefix", Some(prefix)) => Ok(text.strip_prefix(prefix).unwrap_or(text).into()),
        ("removesuffix", Some(suffix)) => Ok(text.strip_suffix(suffix).unwrap_or(text).into()),
        ("join", _) if arguments.len() == 1 => join(meter, &arguments[0], text, None),
        _ => pycompat::unknown_method_callback(state, value, name, arguments),
    }
}
