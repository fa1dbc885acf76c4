//! A Jinja template that behaves as it does in transformers, within limits on its memory and its time.
//!
//! Where Python would fail on a missing or unusual part of a tool's schema, the template goes on.

mod meter;
mod python;

use std::error::Error as _;

use minijinja::machinery::{Instruction, Instructions, Vm, get_compiled_template, make_string_output};
use minijinja::value::merge_maps;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use regex::Regex;

use self::meter::Meter;
use crate::Error;

/// The longest real templates have about 20 KiB.
const MAX_SOURCE_KIB: usize = 1024;
const NAME: &str = "template";
/// The statements that minijinja lacks, each as a pattern with what stands for it.
const STATEMENTS: [(&str, &str); 3] = [
    // These blocks only mark text for training.
    ("(?<end>end)?generation", "${end}with"),
    // Kimi's templates in GGUF files have a queue in a namespace, and minijinja's lists cannot change.
    (r"set _ = (?<list>\w+\.\w+)\.append\((?<item>\w+)\)", "set ${list} = ${list} + [${item}]"),
    (r"set (?<item>\w+) = (?<list>\w+\.\w+)\.pop\(0\)", "set ${item} = ${list}[0] %}{% set ${list} = ${list}[1:]"),
];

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
        let mut environment = Environment::empty();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        // Jinja reads every line ending as a newline.
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        for (statement, replacement) in STATEMENTS {
            let tag = Regex::new(&format!(r"(?<open>\{{%[-+]?\s*){statement}(?<close>\s*[-+]?%\}})"));
            let replacement = format!("${{open}}{replacement}${{close}}");
            source = tag.expect("the pattern is valid").replace_all(&source, replacement).into_owned();
        }
        environment.add_template_owned(NAME, source).map_err(|error| Error::Template(error.to_string()))?;
        Ok(Self(environment))
    }

    /// Renders with the variables of several JSON objects, of which a later one overrides an earlier.
    pub fn render(&self, scopes: &[&serde_json::Value]) -> Result<String, Error> {
        let template = self.0.get_template(NAME).expect("it has been added");
        let compiled = get_compiled_template(&template);
        let meter = Meter::new(template.source(), scopes);
        let mut environment = python::environment(&meter);
        meter.install(&mut environment);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);

        let instructions = rewrite(&compiled.instructions);
        let variables = merge_maps(scopes.iter().map(Value::from_serialize));
        let mut text = String::new();
        let mut output = make_string_output(&mut text);
        let ran = Vm::new(&environment).eval(&instructions, variables, &compiled.blocks, &mut output, AutoEscape::None);
        ran.map_err(|error| match error.source().and_then(|source| source.downcast_ref()) {
            Some(Raised(reason)) => Error::Refused(reason.chars().take(1000).collect()),
            None if error.kind() == ErrorKind::OutOfFuel => {
                Error::Template(format!("it did not end within {} steps", meter.max_steps))
            }
            None => Error::Template(error.to_string()),
        })?;
        Ok(text)
    }
}

/// Whether a template's source has `word` as a string of its own.
pub(crate) fn is_quoted(source: &str, word: &str) -> bool {
    ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{word}{quote}")))
}

/// Sends the operators that differ from Python's to filters, and all that a template builds or writes past the meter.
fn rewrite<'source>(original: &Instructions<'source>) -> Instructions<'source> {
    let mut rewritten = Instructions::new(original.name(), original.source());
    // Where each of the original instructions went.
    let mut new_indices = Vec::new();
    let mut length = 0;
    for (at, instruction) in (0..).map_while(|at| Some((at, original.get(at)?))) {
        new_indices.push(length);
        let filter = |name, arguments| Instruction::ApplyFilter(name, Some(arguments), u8::MAX);
        let (first, second) = match instruction.clone() {
            Instruction::Add => (filter(python::ADD, 2), Some(filter(meter::BUILT, 1))),
            Instruction::StringConcat => (filter(python::CONCAT, 2), Some(filter(meter::BUILT, 1))),
            Instruction::Mul => (filter(python::MULTIPLY, 2), Some(filter(meter::BUILT, 1))),
            Instruction::Slice => (Instruction::Slice, Some(filter(python::SLICED, 1))),
            Instruction::CallMethod(name, count) => {
                (Instruction::CallMethod(python::method_name(name), count), Some(filter(meter::BUILT, 1)))
            }
            builds @ Instruction::ApplyFilter(..) => (builds, Some(filter(meter::BUILT, 1))),
            captures @ (Instruction::EndCapture | Instruction::CallFunction(..) | Instruction::CallObject(_)) => {
                (captures, Some(filter(meter::CAPTURED, 1)))
            }
            Instruction::EmitRaw(text) => (Instruction::LoadConst(text.into()), Some(Instruction::Emit)),
            other => (other, None),
        };
        for instruction in std::iter::once(first).chain(second) {
            length = 1 + rewritten.add_with_line(instruction, original.get_line(at).unwrap_or(0) as u16);
        }
    }
    new_indices.push(length);
    for at in 0..length {
        if let Some(
            Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::Iterate(target)
            | Instruction::BuildMacro(_, target, _),
        ) = rewritten.get_mut(at)
        {
            *target = new_indices.get(*target as usize).copied().unwrap_or(length);
        }
    }
    rewritten
}

fn raise_exception(reason: String) -> Result<Value, minijinja::Error> {
    Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(reason)))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
