//! The view of a model that every other crate reads.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::disk::{Bounces, Shard};
use crate::source::Source;
use crate::tensor::split;
use crate::watch::{self, Hashed};
use crate::{Error, Settings, Tensor, dequantize, gguf, safetensors};

/// The most that a conversion reads at a time, unless one row is longer.
const CHUNK_BYTES: usize = 1 << 20;

/// What a format's reader finds.
#[derive(Debug)]
pub(crate) struct Contents {
    pub shards: Vec<Shard>,
    pub settings: Settings,
    pub tensors: Vec<Tensor>,
}

/// An open model. Any number of threads may read from it at once.
#[derive(Debug)]
pub struct ModelFile {
    contents: Contents,
    by_name: HashMap<String, usize>,
    folder: Option<PathBuf>,
    /// What [`Self::with_views`] and [`Self::borrowing`] have added.
    views: HashMap<String, Tensor>,
    /// How many of the shards are its own. Those after them are another model's.
    own_shards: usize,
}

/// A model's files, opened again for reading its tensors.
#[derive(Debug)]
pub struct Files(Vec<Shard>);

impl Files {
    /// As [`ModelFile::read_rows`].
    pub fn read_rows(&self, tensor: &Tensor, rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        tensor.read(&self.0, rows, out)
    }
}

impl ModelFile {
    /// Opens a GGUF file, the first shard of one, or a folder of safetensors, and checks that every tensor is there.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let folder = path.is_dir().then(|| path.to_owned());
        let contents = if folder.is_some() { safetensors::open(path)? } else { gguf::open(path)? };
        let mut by_name = HashMap::new();
        for (index, tensor) in contents.tensors.iter().enumerate() {
            if by_name.insert(tensor.name.clone(), index).is_some() {
                return Err(Error::layout(path, format!("there are two tensors named {}", tensor.name)));
            }
        }
        Ok(Self { own_shards: contents.shards.len(), contents, by_name, folder, views: HashMap::new() })
    }

    /// The same model for a drafter's use, with further tensors that are views of its own. [`Self::tensor`] finds those
    /// before any other, and [`Self::tensors`] does not list them. The tokenizer's settings are left out.
    pub fn with_views(&self, views: impl IntoIterator<Item = Tensor>) -> Result<Self, Error> {
        let mut settings = Settings::new();
        for (key, value) in self.settings().iter().filter(|(key, _)| !key.starts_with("tokenizer.")) {
            settings.insert(key, value.clone());
        }
        let mut all_views = self.views.clone();
        all_views.extend(views.into_iter().map(|view| (view.name.clone(), view)));
        Ok(Self {
            contents: Contents { shards: self.files(false)?.0, settings, tensors: self.tensors().to_vec() },
            by_name: self.by_name.clone(),
            folder: self.folder.clone(),
            views: all_views,
            own_shards: self.own_shards,
        })
    }

    /// As [`Self::with_views`], for `tensors` of another model, under any names. That model's files count for neither
    /// [`Self::stamps`] nor [`Self::hash`].
    pub fn borrowing(&self, lender: &Self, tensors: impl IntoIterator<Item = Tensor>) -> Result<Self, Error> {
        let first_shard = self.contents.shards.len();
        let borrowed = |tensor: Tensor| Tensor {
            source: Source::Borrowed { first_shard, tensor: Arc::new(tensor.clone()) },
            ..tensor
        };
        let mut both = self.with_views(tensors.into_iter().map(borrowed))?;
        both.contents.shards.extend(lender.files(false)?.0);
        Ok(both)
    }

    /// As [`Self::with_views`], for a folder's multi-token block that GGUF has only in a file of its own. The views and
    /// the settings are those of that file.
    pub fn with_block_apart(&self) -> Result<Option<Self>, Error> {
        let Some(folder) = self.folder() else { return Ok(None) };
        let Some(block) = safetensors::open_block_apart(folder, self.files(false)?.0)? else { return Ok(None) };
        let mut both = self.with_views(block.tensors)?;
        both.contents.settings = block.settings;
        Ok(Some(both))
    }

    pub fn settings(&self) -> &Settings {
        &self.contents.settings
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.contents.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.views.get(name).or_else(|| self.by_name.get(name).map(|&index| &self.contents.tensors[index]))
    }

    pub(crate) fn shards(&self) -> &[Shard] {
        &self.contents.shards
    }

    fn own_shards(&self) -> &[Shard] {
        &self.contents.shards[..self.own_shards]
    }

    /// For safetensors, the folder, which also holds the tokenizer's files.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The files that hold the tensors.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.own_shards().iter().map(|shard| shard.path.as_path())
    }

    /// Numbers that change whenever one of those files does.
    pub fn stamps(&self) -> Vec<i64> {
        self.own_shards().iter().flat_map(Shard::stamp).collect()
    }

    /// Reads those files whole. From then on, reads outlast a change of their times, and see any change of their bytes.
    pub fn hash(&self, progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>) -> Result<Hashed, Error> {
        watch::hash(self.own_shards(), progress)
    }

    /// Stands in for [`Self::hash`], with the digests that it gave for files that had the present [`Self::stamps`].
    pub fn set_digests(&self, digests: &[u128]) {
        self.own_shards().iter().zip(digests).for_each(|(shard, &digest)| shard.known().digest = Some(digest));
    }

    /// Reads rows as blocks of `tensor.kind`. Rows count through the stack: row `r` of expert `e` is `e * rows + r`.
    ///
    /// # Panics
    /// If `rows` leaves the tensor, or `out` is not exactly their size.
    pub fn read_rows(&self, tensor: &Tensor, rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        tensor.read(&self.contents.shards, rows, out)
    }

    /// Opens the files again. Reads that are `direct` bypass the page cache.
    pub fn files(&self, direct: bool) -> Result<Files, Error> {
        let bounces = direct.then(Bounces::default);
        Ok(Files(self.contents.shards.iter().map(|shard| shard.reopen(bounces.as_ref())).collect()))
    }

    /// As [`Self::read_rows`], but gives the values.
    pub fn read_f32(&self, tensor: &Tensor, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        read_f32(&self.contents.shards, tensor, rows, out)
    }
}

pub(crate) fn read_f32(shards: &[Shard], tensor: &Tensor, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
    assert_eq!(out.len(), rows.len() * tensor.columns, "the room for rows {rows:?} of {}", tensor.name);
    let mut bytes = Vec::new();
    for run in chunks(tensor, rows.clone()) {
        let values = &mut out[(run.start - rows.start) * tensor.columns..][..run.len() * tensor.columns];
        bytes.resize(run.len() * tensor.row_bytes(), 0);
        tensor.read(shards, run, &mut bytes)?;
        dequantize(tensor.kind, &bytes, values);
    }
    Ok(())
}

/// Whether two tensors, each with its files, have one shape and rows that `matches` accepts. The files are read only as
/// far as the first row that differs.
pub(crate) fn all_rows_match(
    (one_shards, one): (&[Shard], &Tensor),
    (other_shards, other): (&[Shard], &Tensor),
    matches: impl Fn(&[f32], &[f32]) -> bool,
) -> Result<bool, Error> {
    if [one.columns, one.rows, one.stack] != [other.columns, other.rows, other.stack] {
        return Ok(false);
    }
    let mut one_bytes = Vec::new();
    let mut other_bytes = Vec::new();
    let mut one_row = vec![0.0; one.columns];
    let mut other_row = vec![0.0; one.columns];
    for run in chunks(one, 0..one.rows * one.stack) {
        one_bytes.resize(run.len() * one.row_bytes(), 0);
        other_bytes.resize(run.len() * other.row_bytes(), 0);
        one.read(one_shards, run.clone(), &mut one_bytes)?;
        other.read(other_shards, run, &mut other_bytes)?;
        if one.kind == other.kind && one_bytes == other_bytes {
            continue;
        }
        for (first, second) in one_bytes.chunks(one.row_bytes()).zip(other_bytes.chunks(other.row_bytes())) {
            dequantize(one.kind, first, &mut one_row);
            dequantize(other.kind, second, &mut other_row);
            if !matches(&one_row, &other_row) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Cuts `rows` into runs that are small enough to convert in the processor's caches.
pub(crate) fn chunks(tensor: &Tensor, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    // A power of two, so that runs and attention heads share their boundaries.
    let size = 1 << (CHUNK_BYTES / tensor.row_bytes()).max(1).ilog2();
    split(rows, size).map(|(_, run)| run)
}
