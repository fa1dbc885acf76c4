//! Holds one rendering to memory and time in proportion to its conversation.

use std::sync::{Arc, Mutex};

use minijinja::{Environment, Error, ErrorKind, Value};

use crate::python_json::str_of;

/// The filters that count a value which an operation has built, and one which holds text that was written.
pub(super) const BUILT: &str = "_built";
pub(super) const CAPTURED: &str = "_captured";

/// A rendering may hold this much, and [`COPIES`] of its source and variables.
const MIN_BYTES: usize = 1 << 20;
const COPIES: usize = 8;
/// What a JSON value counts as beside its text, since a template puts marks or indents around it.
const VALUE_BYTES: usize = 32;
/// How often a rendering may build that much in all. Some templates copy their whole text for each message.
const REBUILDS: usize = 256;
/// Smaller values are not worth following, and the limit on steps bounds them.
const SMALL_BYTES: usize = 64;

/// Real templates take about a hundred steps for each value, and some look at all later messages for each message.
const MIN_STEPS: usize = 2_000_000;
const STEPS_PER_VALUE: usize = 500;
const STEPS_PER_PAIR: usize = 16;
const MAX_STEPS: usize = 200_000_000;

#[derive(Clone)]
pub(super) struct Meter {
    pub max_bytes: usize,
    pub max_steps: usize,
    usage: Arc<Mutex<MemoryUse>>,
}

#[derive(Default)]
struct MemoryUse {
    /// What the template has built, with its bytes. A value that only this list refers to is no longer in use.
    values: Vec<(Tracked, usize)>,
    built: usize,
    /// What `built` was after the last sweep.
    in_use: usize,
    /// The bytes written to the prompt, or to a macro or a block that has not ended.
    written: usize,
    /// All bytes that have been built or written.
    total: usize,
}

enum Tracked {
    Text(Arc<str>),
    List(Arc<Vec<Value>>),
}

impl Tracked {
    fn of(value: &Value) -> Option<Self> {
        match value.as_str() {
            Some(text) if text.len() < SMALL_BYTES => None,
            Some(_) => value.to_str().map(Self::Text),
            None => value.downcast_object().map(Self::List),
        }
    }

    fn references(&self) -> usize {
        match self {
            Self::Text(text) => Arc::strong_count(text),
            Self::List(items) => Arc::strong_count(items),
        }
    }

    /// The bytes of a value that has just been built, whose items may be new too.
    fn bytes(&self) -> usize {
        let own_text = |item: &Value| Self::of(item).filter(|it| it.references() == 2).map_or(0, |it| it.bytes());
        match self {
            Self::Text(text) => text.len(),
            Self::List(items) => items.iter().map(|item| size_of::<Value>() + own_text(item)).sum(),
        }
    }
}

#[derive(Default)]
struct Size {
    text: usize,
    values: usize,
}

impl Size {
    fn add(&mut self, value: &serde_json::Value) {
        // JSON escapes a control character in six bytes.
        let escaped = |text: &str| text.len() + 5 * text.bytes().filter(u8::is_ascii_control).count();
        self.values += 1;
        match value {
            serde_json::Value::String(text) => self.text += escaped(text),
            serde_json::Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            serde_json::Value::Object(fields) => {
                self.text += fields.keys().map(|key| escaped(key)).sum::<usize>();
                fields.values().for_each(|field| self.add(field));
            }
            _ => {}
        }
    }
}

impl Meter {
    pub fn new(source: &str, scopes: &[&serde_json::Value]) -> Self {
        let mut size = Size { text: source.len(), values: 0 };
        scopes.iter().for_each(|scope| size.add(scope));
        let messages: usize = scopes.iter().filter_map(|scope| scope["messages"].as_array()).map(Vec::len).sum();
        Self {
            max_bytes: MIN_BYTES + COPIES * (size.text + size.values * VALUE_BYTES),
            max_steps: MAX_STEPS.min(MIN_STEPS + STEPS_PER_VALUE * size.values + STEPS_PER_PAIR * messages.pow(2)),
            usage: Arc::default(),
        }
    }

    pub fn install(&self, environment: &mut Environment) {
        environment.set_fuel(Some(self.max_steps as u64));
        let meter = self.clone();
        environment.add_filter(BUILT, move |value: &Value| meter.count(value));
        let meter = self.clone();
        environment.add_filter(CAPTURED, move |value: &Value| {
            meter.update(|usage| usage.written = usage.written.saturating_sub(value.as_str().map_or(0, str::len)))?;
            meter.count(value)
        });
        let meter = self.clone();
        environment.set_formatter(move |output, _, value| {
            let text = str_of(value, meter.max_bytes)?;
            let text = text.as_str().unwrap_or_default();
            meter.update(|usage| {
                usage.written += text.len();
                usage.total += text.len();
            })?;
            Ok(output.write_str(text)?)
        });
    }

    /// Refuses a value of this size before it is built.
    pub fn check(&self, bytes: usize) -> Result<(), Error> {
        let too_large = || format!("it takes more than the limit of {} bytes for this conversation", self.max_bytes);
        if bytes <= self.max_bytes { Ok(()) } else { Err(Error::new(ErrorKind::InvalidOperation, too_large())) }
    }

    /// Follows a value that only the caller refers to. Any other has been counted, or is one of the variables.
    pub fn count(&self, value: &Value) -> Result<Value, Error> {
        if let Some(tracked) = Tracked::of(value).filter(|tracked| tracked.references() == 2) {
            let bytes = tracked.bytes() + size_of::<(Tracked, usize)>();
            self.update(|usage| {
                usage.values.push((tracked, bytes));
                usage.built += bytes;
                usage.total += bytes;
            })?;
        }
        Ok(value.clone())
    }

    fn update(&self, change: impl FnOnce(&mut MemoryUse)) -> Result<(), Error> {
        let mut usage = self.usage.lock().expect("nothing panics while it is held");
        change(&mut usage);
        if usage.built > usage.in_use + usage.in_use / 2 + (16 << 10) || usage.built + usage.written > self.max_bytes {
            // A sweep is work too.
            usage.total += usage.values.len();
            usage.values.retain(|(tracked, _)| tracked.references() > 1);
            usage.built = usage.values.iter().map(|(_, bytes)| bytes).sum();
            usage.in_use = usage.built;
        }
        self.check((usage.built + usage.written).max(usage.total / REBUILDS))
    }
}
