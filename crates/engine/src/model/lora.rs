//! LoRA adapters. Those of one engine are laid side by side, as [`outcore_ops::Graph::adapted`] says, and placed like any weights.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use outcore_formats::{AdapterFile, Tensor};
use outcore_ops::layout::BLOCK;
use outcore_ops::{Matrix, adapter_columns};

use super::adapters::{Adapter, Adapters};
use super::file::Model;
use crate::error::{Error, within};

/// The most adapters, and the most that their ranks may add up to.
const MAX_ADAPTERS: usize = 256;
const MAX_COLUMNS: usize = 4096;

impl Model {
    pub(crate) fn with_adapters(&self, paths: &[PathBuf]) -> Result<Self, Error> {
        within("the number of adapters", paths.len(), 0..=MAX_ADAPTERS)?;
        let files = paths.iter().map(|path| AdapterFile::open(path, &self.file)).collect::<Result<Vec<_>, _>>()?;
        let ranks = files.iter().map(|file| file.matrices().iter().map(|matrix| matrix.rank).fold(1, usize::max));
        let columns = adapter_columns(ranks);
        let Some(width) = columns.last().map(|last| last.end.next_multiple_of(BLOCK)) else { return Ok(self.clone()) };
        within("the sum of the adapters' ranks", width, 0..=MAX_COLUMNS)?;

        let (mut pairs, mut each) = (HashMap::new(), Vec::new());
        for (file, columns) in files.iter().zip(columns) {
            let mut hasher = blake3::Hasher::new();
            for matrix in file.matrices() {
                let (a, mut b) = (file.read_a(matrix)?, file.read_b(matrix)?);
                b.iter_mut().for_each(|value| *value *= matrix.scale);
                hasher.update(matrix.name.as_bytes()).update(bytemuck::cast_slice(&a)).update(bytemuck::cast_slice(&b));
                let blank = || [a.len(), b.len()].map(|values| vec![0.0; values / matrix.rank * width]);
                let [down, up] = pairs.entry(&matrix.name).or_insert_with(blank);
                down[columns.start * a.len() / matrix.rank..][..a.len()].copy_from_slice(&a);
                for (row, own) in up.chunks_mut(width).zip(b.chunks(matrix.rank)) {
                    row[columns.start..][..own.len()].copy_from_slice(own);
                }
            }
            each.push(Adapter { columns, fingerprint: hasher.finalize().to_hex().to_string() });
        }

        let names = |name: &str| ["a", "b"].map(|factor| format!("{name}.lora_{factor}"));
        let mut tensors = HashMap::new();
        for (name, [down, up]) in pairs {
            // Sums take four values at a time.
            let own: Vec<&Matrix> = self.graph.matrices.iter().filter(|matrix| matrix.name == *name).collect();
            if own.is_empty()
                && name.starts_with("blk.")
                && self.graph.vectors.iter().all(|it| it.name.as_ref() != Some(name))
            {
                // The model is right without this matrix, as in a layer that reads another's KV.
                continue;
            } else if own.is_empty() || own.iter().any(|matrix| !matrix.rows.is_multiple_of(4) || matrix.groups > 1) {
                return Err(Error::NotAdaptable(name.clone()));
            }
            for (name, (columns, values)) in names(name).into_iter().zip([(down.len() / width, down), (width, up)]) {
                tensors.insert(name.clone(), Tensor::of_floats(name, columns, &values));
            }
        }
        let pair = |matrix: &Matrix| {
            let [down, up] = names(&matrix.name).map(|name| tensors.get(&name).map(Matrix::from));
            Some([down?, matrix.parts.iter().fold(up?, |up, (period, part)| up.rows_of(*period, part.clone()))])
        };
        let mut model = self.with_graph(Arc::new(self.graph.adapted(width, pair)));
        model.adapters = Arc::new(Adapters { each, tensors, plain: Some(self.graph.clone()) });
        Ok(model)
    }
}
