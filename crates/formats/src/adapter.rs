//! A LoRA adapter, checked against the model that it is for.

use std::collections::BTreeMap;
use std::path::Path;

use crate::disk::Shard;
use crate::model_file::read_f32;
use crate::{Error, ModelFile, Tensor, gguf, safetensors};

pub(crate) const USE_PLAIN: &str = "use a plain LoRA adapter, or merge this one into its model first";
pub(crate) const USE_ITS_BASE: &str = "use the adapter with the model that it was trained on";

/// What an adapter adds to one matrix: `scale * B * A`.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// The base's tensor, such as `blk.0.attn_q.weight`.
    pub name: String,
    pub rank: usize,
    pub scale: f32,
    pub(crate) a: Tensor,
    pub(crate) b: Tensor,
}

/// An open adapter, with rows and columns in the order of its base's view.
#[derive(Debug)]
pub struct AdapterFile {
    shards: Vec<Shard>,
    matrices: Vec<LowRank>,
}

impl AdapterFile {
    /// Opens a folder that PEFT saved, or a GGUF adapter. No weights are read.
    pub fn open(path: &Path, base: &ModelFile) -> Result<Self, Error> {
        let open = if path.is_dir() { safetensors::open_adapter } else { gguf::open_adapter };
        let (shards, mut matrices) = open(path, base)?;
        if matrices.is_empty() {
            return Err(Error::refused(
                path,
                "this adapter changes nothing of the text model",
                "use the model without it",
            ));
        }
        matrices.sort_by(|one, other| one.name.cmp(&other.name));
        if let Some(pair) = matrices.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(Error::damaged(path, format!("it adapts {} twice", pair[0].name)));
        }
        matrices.iter().try_for_each(|matrix| matrix.check(path, base))?;
        // In a tied model the embedding's tensor is the output matrix. The adapter changes only that use of it.
        for matrix in &mut matrices {
            matrix.name = base_tensor(base, &matrix.name).expect("it has been checked").name.clone();
        }
        Ok(Self { shards, matrices })
    }

    /// The adapted matrices, in the order of their names.
    pub fn matrices(&self) -> &[LowRank] {
        &self.matrices
    }

    /// Reads A: `rank` rows, each with a value for every column of the base's matrix.
    pub fn read_a(&self, matrix: &LowRank) -> Result<Vec<f32>, Error> {
        self.read(&matrix.a)
    }

    /// Reads B: a row for every row of the base's matrix, each of `rank` values. The scale is not in them.
    pub fn read_b(&self, matrix: &LowRank) -> Result<Vec<f32>, Error> {
        self.read(&matrix.b)
    }

    /// The files that hold the weights and the scales.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.shards.iter().map(|shard| shard.path.as_path())
    }

    /// Numbers that change whenever one of those files does.
    pub fn stamps(&self) -> Vec<i64> {
        self.shards.iter().flat_map(Shard::stamp).collect()
    }

    fn read(&self, factor: &Tensor) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; factor.rows * factor.columns];
        read_f32(&self.shards, factor, 0..factor.rows, &mut values)?;
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            return Err(Error::damaged(&self.shards[0].path, format!("the tensor {} holds {value}", factor.name)));
        }
        Ok(values)
    }
}

impl LowRank {
    fn check(&self, path: &Path, base: &ModelFile) -> Result<(), Error> {
        let Self { name, rank, scale, a, b } = self;
        let Some(matrix) = base_tensor(base, name) else {
            return Err(Error::refused(path, format!("it adapts {name}, which the model does not have"), USE_ITS_BASE));
        };
        if name.ends_with("token_embd.weight") || matrix.stack > 1 {
            let cause = format!("it adapts {name}, and outcore does not adapt embeddings or experts");
            return Err(Error::refused(path, cause, USE_PLAIN));
        }
        if [a.rows, a.stack, b.columns, b.stack] != [*rank, 1, *rank, 1] || !scale.is_finite() {
            return Err(Error::damaged(
                path,
                format!("its factors for {name} have no common rank, or no finite scale"),
            ));
        }
        if [b.rows, a.columns] != [matrix.rows, matrix.columns] {
            let shapes =
                format!("{} by {}, and the model's is {} by {}", b.rows, a.columns, matrix.rows, matrix.columns);
            return Err(Error::refused(path, format!("its {name} is {shapes}"), USE_ITS_BASE));
        }
        Ok(())
    }
}

/// The tensor of `base` that serves as the matrix with this name.
pub(crate) fn base_tensor<'a>(base: &'a ModelFile, name: &str) -> Option<&'a Tensor> {
    base.tensor(name).or_else(|| base.tensor("token_embd.weight").filter(|_| name == "output.weight"))
}

pub(crate) fn unsupported_tensor(path: &Path, name: &str) -> Error {
    Error::refused(
        path,
        format!("outcore has no use for the adapter's tensor {name}, so it would answer wrongly"),
        USE_PLAIN,
    )
}

/// The two low-rank factors of one matrix.
pub(crate) struct Factors<'a, T> {
    pub matrix: &'a str,
    pub a: T,
    pub b: T,
}

/// Pairs up the tensors whose names differ only in the `suffixes` of A and of B.
pub(crate) fn pair_up<'a, T: Copy>(
    path: &Path,
    tensors: impl Iterator<Item = (&'a str, T)>,
    suffixes: [&str; 2],
) -> Result<Vec<Factors<'a, T>>, Error> {
    let mut halves: BTreeMap<&str, [Option<T>; 2]> = BTreeMap::new();
    for (name, tensor) in tensors {
        let found = (0..2).find_map(|half| Some((half, name.strip_suffix(suffixes[half])?)));
        let (half, matrix) = found.ok_or_else(|| unsupported_tensor(path, name))?;
        if halves.entry(matrix).or_insert([None; 2])[half].replace(tensor).is_some() {
            return Err(Error::damaged(path, format!("there are two tensors named {name}")));
        }
    }
    let pair = |(matrix, halves): (_, [Option<T>; 2])| match halves {
        [Some(a), Some(b)] => Ok(Factors { matrix, a, b }),
        _ => Err(Error::damaged(path, format!("it has only one of the two factors for {matrix}"))),
    };
    halves.into_iter().map(pair).collect()
}
