//! Lowers what schemas say of numbers and strings.

use serde_json::{Value, json};

use super::keywords::{Subschema, bound};
use super::memory::CompileBudget;
use super::pattern;
use crate::Error;

/// The most characters, items or properties that a schema may demand.
pub(super) const MAX_MIN_COUNT: u64 = 65_536;
/// `llguidance` reads the whole part of a bound as `i64`, so wider ranges are narrowed to this.
const LARGEST_BOUND: f64 = 9e18;
/// The heap that the pattern of a range takes, for the square of its bound's digits.
const DIGIT_BYTES: usize = 40;

/// The formats that `llguidance` knows.
const BUILT_IN: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

pub(super) fn check_min_count(lowered: &Value, keyword: &str) -> Result<(), Error> {
    match lowered[keyword].as_u64() {
        Some(count) if count > MAX_MIN_COUNT => {
            Err(Error::grammar(format!("{keyword} is past the limit of {MAX_MIN_COUNT}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn number(parts: &[Subschema], kind: &str, budget: &mut CompileBudget) -> Result<Value, Error> {
    let mut lowered = json!({"type": kind});
    let mut multiples = Vec::new();
    for part in parts {
        for (inclusive, exclusive, sign) in
            [("minimum", "exclusiveMinimum", -1.0), ("maximum", "exclusiveMaximum", 1.0)]
        {
            let own = part.read(inclusive, "a number", Value::as_f64)?;
            // Draft 4 has a flag beside the bound.
            let strict = match part.get(exclusive) {
                Some(Value::Bool(is_strict)) => own.filter(|_| *is_strict),
                _ => part.read(exclusive, "a number", Value::as_f64)?,
            };
            for (keyword, limit) in [(inclusive, own), (exclusive, strict)] {
                let tightest = lowered[keyword].as_f64().map_or(f64::MAX, |limit| limit * sign);
                if let Some(limit) = limit.filter(|limit| limit * sign < tightest) {
                    let limit = sign * LARGEST_BOUND.min(limit * sign);
                    budget.spend(limit.to_string().len().pow(2) * DIGIT_BYTES)?;
                    lowered[keyword] = limit.into();
                }
            }
        }
        let multiple = part.read("multipleOf", "a number above 0", |it| it.as_f64().filter(|&it| it > 0.0))?;
        multiples.extend(multiple.map(|multiple| json!({"type": kind, "multipleOf": multiple})));
    }
    if !multiples.is_empty() {
        lowered["allOf"] = multiples.into();
    }
    Ok(lowered)
}

pub(super) fn string(parts: &[Subschema], budget: &mut CompileBudget) -> Result<Value, Error> {
    let mut lowered = json!({"type": "string"});
    bound(parts, "minLength", "maxLength", &mut lowered)?;
    check_min_count(&lowered, "minLength")?;
    let mut conditions = Vec::new();
    for part in parts {
        let own = part.read("pattern", "a string", Value::as_str)?;
        let format = part.read("format", "a string", Value::as_str)?.map(narrower_format);
        conditions.extend(format.filter(|it| BUILT_IN.contains(it)).map(|it| json!({"type": "string", "format": it})));
        // A pattern beside a format that is no standard says what its writer means by that.
        if let Some(source) = own.map(String::from).or_else(|| format_pattern(format?)) {
            let patterns = pattern::lower(&source, budget)?;
            conditions.extend(patterns.into_iter().map(|it| json!({"type": "string", "pattern": it})));
        }
    }
    if !conditions.is_empty() {
        lowered["allOf"] = conditions.into();
    }
    Ok(lowered)
}

/// A built-in format whose strings all have `format` too, or else `format` itself.
fn narrower_format(format: &str) -> &str {
    match format {
        "url" | "iri" | "multi-host-uri" => "uri",
        "idn-email" | "name-email" => "email",
        "idn-hostname" => "hostname",
        "guid" => "uuid",
        other => other,
    }
}

/// The pattern of a format that JSON Schema, OpenAPI or pydantic names. Any other format is an annotation, as `path`
/// and `password` are.
pub(super) fn format_pattern(format: &str) -> Option<String> {
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    const HEX: &str = "[0-9a-fA-F]";
    let ipv4 = format!(r"({OCTET}\.){{3}}{OCTET}");
    let groups = |most: usize| {
        if most == 0 { String::new() } else { format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{}}})?", most - 1) }
    };
    let shortened: String = (0..8).map(|before| format!("|{}::{}", groups(before), groups(7 - before))).collect();
    let ipv6 = format!("(({HEX}{{1,4}}:){{7}}{HEX}{{1,4}}{shortened})");
    let ipv4_range = format!("{ipv4}(/(3[0-2]|[12]?[0-9]))?");
    let ipv6_range = format!("{ipv6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?");
    let base64 = |digit: &str| format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?");
    let whole = match format {
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            let version = &format["uuid".len()..];
            format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}")
        }
        "ipvanyaddress" => format!("{ipv4}|{ipv6}"),
        "ipv4network" | "ipv4interface" => ipv4_range,
        "ipv6network" | "ipv6interface" => ipv6_range,
        "ipvanynetwork" | "ipvanyinterface" => format!("{ipv4_range}|{ipv6_range}"),
        "base64" | "byte" => base64("[0-9a-zA-Z+/]"),
        "base64url" => base64("[0-9a-zA-Z_-]"),
        "jwt" => r"[\w-]+\.[\w-]+\.[\w-]*".into(),
        "fraction" => r"-?\d+(/[1-9]\d*|\.\d+)?".into(),
        "json-pointer" => "(/([^~/]|~[01])*)*".into(),
        "uri-reference" | "iri-reference" => format!(r"([\w.~:/?#@!$&'()*+,;=-]|%{HEX}{{2}})*"),
        _ => return None,
    };
    Some(format!("^({whole})$"))
}
