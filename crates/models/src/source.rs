//! Checked access to a model's settings and tensors, so that no file can break the graph's assertions.

use std::ops::RangeInclusive;

use outcore_formats::{ModelFile, Tensor};
use outcore_ops::{Graph, Matrix, Norm, Vector, layout};

use crate::Error;

/// Any size that has no tighter limit. The product of two such sizes cannot overflow.
pub(crate) const ANY: RangeInclusive<usize> = 1..=i32::MAX as usize;

/// A model, or one of its layers. Keys are given without the architecture, and tensors without layer and `.weight`.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub file: &'a ModelFile,
    pub architecture: &'a str,
    layer: Option<usize>,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a ModelFile) -> Result<Self, Error> {
        const KEY: &str = "general.architecture";
        let architecture = file.settings().string(KEY)?.ok_or_else(|| missing("setting", KEY))?;
        Ok(Self { file, architecture, layer: None })
    }

    pub fn layers(&self) -> Result<impl Iterator<Item = Self>, Error> {
        Ok((0..self.count("block_count", ANY)?).map(|layer| Self { layer: Some(layer), ..*self }))
    }

    /// The width of the state that passes from layer to layer.
    pub fn width(&self) -> Result<usize, Error> {
        self.count("embedding_length", 1..=Norm::MAX_WIDTH)
    }

    pub fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize, Error> {
        self.optional_count(key, range)?.ok_or_else(|| missing("setting", &self.key(key)))
    }

    pub fn optional_count(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Error> {
        let key = self.key(key);
        match self.file.settings().count(&key)? {
            Some(count) if !range.contains(&count) => {
                Err(Error::Unsupported(format!("{key} = {count}, outside {} to {}", range.start(), range.end())))
            }
            count => Ok(count),
        }
    }

    pub fn factor(&self, key: &str) -> Result<f32, Error> {
        self.optional_factor(key)?.ok_or_else(|| missing("setting", &self.key(key)))
    }

    /// A positive number. GGUF's writers use 0 for one that is not set.
    pub fn optional_factor(&self, key: &str) -> Result<Option<f32>, Error> {
        let key = self.key(key);
        match self.file.settings().float(&key)?.filter(|&factor| factor != 0.0) {
            Some(factor) if factor < f32::MIN_POSITIVE => {
                Err(Error::Inconsistent(format!("the setting {key} should be positive, and is {factor:?}")))
            }
            factor => Ok(factor),
        }
    }

    fn tensor_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| format!("{name}.weight"), |layer| format!("blk.{layer}.{name}.weight"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensor(name).is_ok()
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor, Error> {
        let name = self.tensor_name(name);
        self.file.tensor(&name).ok_or_else(|| missing("tensor", &name))
    }

    /// `shape` is columns, rows and stack.
    pub fn shaped(&self, name: &str, shape: [usize; 3]) -> Result<&'a Tensor, Error> {
        let tensor = self.tensor(name)?;
        let found = [tensor.columns, tensor.rows, tensor.stack];
        if found != shape {
            let (name, found, shape) = (&tensor.name, describe(found), describe(shape));
            return Err(Error::Inconsistent(format!(
                "the tensor {name} is {found}, and the settings call for {shape}"
            )));
        }
        Ok(tensor)
    }

    pub fn vector(&self, name: &str, length: usize) -> Result<Vector, Error> {
        Ok(Vector { name: self.shaped(name, [length, 1, 1])?.name.clone(), length })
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
