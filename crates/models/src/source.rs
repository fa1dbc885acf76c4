//! Checked access to a model's settings and tensors, so that no file can break the graph's assertions.

use std::ops::RangeInclusive;

use outcore_formats::{Array, KeyLog, ModelFile, Tensor, Value};
use outcore_ops::{Graph, Matrix, Norm, Vector, layout};

use crate::Error;

/// Any size that has no tighter limit. The product of two such sizes cannot overflow.
pub(crate) const ANY: RangeInclusive<usize> = 1..=i32::MAX as usize;

const MAX_LAYERS: usize = 4096;

/// What of a file has been accounted for, under its full names.
#[derive(Default)]
pub(crate) struct Used {
    pub settings: KeyLog,
    pub tensors: KeyLog,
}

/// A model, or one of its layers. Keys are given without the architecture, and tensors without their layer. A
/// tensor whose name has no dot is a `.weight`.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub file: &'a ModelFile,
    pub architecture: &'a str,
    pub layer: Option<usize>,
    pub used: &'a Used,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a ModelFile, used: &'a Used) -> Result<Self, Error> {
        const KEY: &str = "general.architecture";
        let architecture = file.settings().string(KEY)?.ok_or_else(|| missing("setting", KEY))?;
        Ok(Self { file, architecture, layer: None, used })
    }

    /// A block that predicts further tokens is no layer.
    pub fn layer_count(&self) -> Result<usize, Error> {
        let blocks = self.count("block_count", 1..=MAX_LAYERS)?;
        Ok(blocks - self.optional_count("nextn_predict_layers", 0..=blocks - 1)?.unwrap_or(0))
    }

    pub fn layers(&self) -> Result<Vec<Self>, Error> {
        Ok((0..self.layer_count()?).map(|layer| Self { layer: Some(layer), ..*self }).collect())
    }

    /// The model that this is a layer of.
    pub fn whole(&self) -> Self {
        Self { layer: None, ..*self }
    }

    /// The width of the state that passes from layer to layer.
    pub fn width(&self) -> Result<usize, Error> {
        match self.whole().count("embedding_length", 1..=Norm::MAX_WIDTH)? {
            width if width.is_multiple_of(layout::BLOCK) => Ok(width),
            width => Err(Error::Unsupported(format!("a width of {width}, no multiple of {}", layout::BLOCK))),
        }
    }

    /// The full name of a setting, which from now on counts as read.
    pub fn key(&self, key: &str) -> String {
        let key = format!("{}.{key}", self.architecture);
        self.used.settings.note(&key);
        key
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize, Error> {
        self.optional_count(key, range)?.ok_or_else(|| missing("setting", &self.key(key)))
    }

    pub fn optional_count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Error> {
        let key = self.key(key);
        let count = match (self.file.settings().get(&key), self.layer) {
            (Some(Value::Array(_)), Some(_)) => {
                let counts = self.file.settings().integers(&key)?.unwrap_or_default();
                Some(usize::try_from(self.own(&key, &counts)?).unwrap_or(usize::MAX))
            }
            _ => self.file.settings().count(&key)?,
        };
        match count {
            Some(count) if !range.contains(&count) => {
                Err(Error::Unsupported(format!("{key} = {count}, outside {} to {}", range.start(), range.end())))
            }
            count => Ok(count),
        }
    }

    /// A list of counts that is not by layer.
    pub fn optional_list(&self, key: &str) -> Result<Option<Vec<usize>>, Error> {
        let key = self.key(key);
        let count = |number: i64| {
            usize::try_from(number).map_err(|_| Error::Inconsistent(format!("the setting {key} has {number}")))
        };
        self.file.settings().integers(&key)?.map(|numbers| numbers.into_iter().map(count).collect()).transpose()
    }

    pub fn list(&self, key: &str, length: usize) -> Result<Vec<usize>, Error> {
        match self.optional_list(key)?.ok_or_else(|| missing("setting", &self.key(key)))? {
            list if list.len() == length => Ok(list),
            list => Err(Error::Inconsistent(format!(
                "the setting {} has {} numbers, not {length}",
                self.key(key),
                list.len()
            ))),
        }
    }

    /// This layer's entry in a list.
    fn own<T: Copy>(&self, key: &str, list: &[T]) -> Result<T, Error> {
        let short = || Error::Inconsistent(format!("the setting {key} has only {} layers", list.len()));
        self.layer.and_then(|layer| list.get(layer).copied()).ok_or_else(short)
    }

    /// Whether a list of flags has this layer. Without a list, all are but the last of each `period`, which the
    /// setting `period_key` may change.
    pub fn is_among(&self, list_key: &str, period_key: &str, period: usize) -> Result<bool, Error> {
        if let Some(is_listed) = self.is_listed(list_key)? {
            return Ok(is_listed);
        }
        let period = self.optional_count(period_key, ANY)?.unwrap_or(period);
        Ok(self.layer.is_some_and(|layer| layer % period != period - 1))
    }

    /// This layer's flag, if the setting is a list of them.
    pub fn is_listed(&self, key: &str) -> Result<Option<bool>, Error> {
        match self.file.settings().get(&self.key(key)) {
            Some(Value::Array(Array::Bool(flags))) => self.own(&self.key(key), flags).map(Some),
            Some(Value::Array(_)) => Ok(Some(self.count(key, 0..=1)? == 1)),
            _ => Ok(None),
        }
    }

    pub fn factor(&self, key: &str) -> Result<f32, Error> {
        self.optional_factor(key)?.ok_or_else(|| missing("setting", &self.key(key)))
    }

    /// A positive number. GGUF's writers use 0 for one that is not set.
    pub fn optional_factor(&self, key: &str) -> Result<Option<f32>, Error> {
        let key = self.key(key);
        let factor = match (self.file.settings().get(&key), self.layer) {
            (Some(Value::Array(Array::F32(factors))), Some(_)) => Some(self.own(&key, factors)?),
            _ => self.file.settings().float(&key)?,
        };
        match factor.filter(|&factor| factor != 0.0) {
            Some(factor) if !(f32::MIN_POSITIVE..=f32::MAX).contains(&factor) => {
                Err(Error::Inconsistent(format!("the setting {key} should be positive, and is {factor:?}")))
            }
            factor => Ok(factor),
        }
    }

    fn tensor_name(&self, name: &str) -> String {
        const WITHOUT_ENDING: [&str; 5] = ["ssm_a", "ssm_d", "d2t", "attn_conv_base", "ffn_conv_base"];
        let ending = if name.contains('.') || WITHOUT_ENDING.contains(&name) { "" } else { ".weight" };
        self.layer.map_or_else(|| format!("{name}{ending}"), |layer| format!("blk.{layer}.{name}{ending}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensor(name).is_ok()
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor, Error> {
        let name = self.tensor_name(name);
        self.file.tensor(&name).ok_or_else(|| missing("tensor", &name))
    }

    /// Notes that the model is right without this tensor.
    pub fn ignore(&self, name: &str) {
        self.used.tensors.note(&self.tensor_name(name));
    }

    /// `shape` is columns, rows and stack.
    pub fn shaped(&self, name: &str, shape: [usize; 3]) -> Result<&'a Tensor, Error> {
        let tensor = self.tensor(name)?;
        self.ignore(name);
        let found = [tensor.columns, tensor.rows, tensor.stack];
        if found != shape {
            let name = &tensor.name;
            let found = describe(found);
            let shape = describe(shape);
            return Err(Error::Inconsistent(format!(
                "the tensor {name} is {found}, and the settings call for {shape}"
            )));
        }
        Ok(tensor)
    }

    pub fn vector(&self, name: &str, length: usize) -> Result<Vector, Error> {
        self.vectors(name, length, 1)
    }

    pub fn optional_vector(&self, name: &str, length: usize) -> Result<Option<Vector>, Error> {
        self.has(name).then(|| self.vector(name, length)).transpose()
    }

    /// Rows, one after another.
    pub fn vectors(&self, name: &str, length: usize, rows: usize) -> Result<Vector, Error> {
        Ok(Vector { name: Some(self.shaped(name, [length, rows, 1])?.name.clone()), start: 0, length: length * rows })
    }

    pub fn read(&self, name: &str, length: usize) -> Result<Vec<f32>, Error> {
        let tensor = self.shaped(name, [length, 1, 1])?;
        let mut values = vec![0.0; length];
        self.file.read_f32(tensor, 0..1, &mut values)?;
        Ok(values)
    }

    pub fn matrix(&self, name: &str, inputs: usize, outputs: usize) -> Result<Matrix, Error> {
        self.stack(name, inputs, outputs, 1)
    }

    pub fn stack(&self, name: &str, inputs: usize, outputs: usize, stack: usize) -> Result<Matrix, Error> {
        let tensor = self.shaped(name, [inputs, outputs, stack])?;
        if !inputs.is_multiple_of(layout::BLOCK) || inputs > Graph::MAX_COLUMNS {
            let rule = format!("not a multiple of {} up to {}", layout::BLOCK, Graph::MAX_COLUMNS);
            return Err(Error::Unsupported(format!("a matrix, {}, with {inputs} inputs ({rule})", tensor.name)));
        }
        Ok(tensor.into())
    }
}

fn missing(what: &str, name: &str) -> Error {
    Error::Inconsistent(format!("the model lacks the {what} {name}"))
}

fn describe(shape: [usize; 3]) -> String {
    match shape {
        [length, 1, 1] => format!("{length} values"),
        [columns, rows, 1] => format!("{rows} rows of {columns}"),
        [columns, rows, stack] => format!("{stack} matrices with {rows} rows of {columns}"),
    }
}
