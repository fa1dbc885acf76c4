//! All that decides a page's bits, beside its tokens.

use outcore_formats::ModelFile;
use outcore_memory::Key;
use outcore_ops::Graph;

use crate::device::Processor;
use crate::{Error, Numerics, Setup};

/// Rises whenever any kernel gives other bits than before, or a page's layout changes.
const ARITHMETIC: u32 = 2;
/// How many rows of each tensor a fingerprint reads.
const SAMPLES: usize = 2;

#[derive(Clone, Debug)]
pub(crate) struct Identity {
    /// Tells models apart by their shapes and some of their weights. A copy has the same one, in every release.
    pub model: String,
    /// It also changes with any byte of the files, the KV types, the arithmetic and the cache's owner.
    pub root: Key,
    /// The last three, for people.
    pub variant: String,
}

/// See [`Identity::model`].
pub(super) fn fingerprint(file: &ModelFile) -> Result<String, Error> {
    let (mut hasher, mut row) = (blake3::Hasher::new(), Vec::new());
    let mut tensors: Vec<_> = file.tensors().iter().collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    for tensor in tensors {
        let rows = tensor.rows * tensor.stack;
        hasher.update(format!("{} {} {} {rows}\n", tensor.name, tensor.kind as u32, tensor.columns).as_bytes());
        row.resize(tensor.row_bytes(), 0);
        for first in (0..rows).step_by(rows.div_ceil(SAMPLES).max(1)) {
            file.read_rows(tensor, first..first + 1, &mut row)?;
            hasher.update(&row);
        }
    }
    Ok(hasher.finalize().to_hex().to_string())
}

impl Identity {
    /// The kernels must have been settled.
    pub fn of(setup: &Setup) -> Result<Self, Error> {
        let file = &setup.raw.file;
        let model = fingerprint(file)?;
        let arithmetic = match (&setup.processor, setup.options.numerics) {
            (Processor::Gpu(gpu, _), Numerics::Fast) if gpu.features().float_matrices => "fast".into(),
            (Processor::Gpu(gpu, card), _) if gpu.features().float_matrices => {
                format!("exact on {}, {}, with {}", card.name, card.driver, gpu.features())
            }
            _ => "portable".into(),
        };
        let [keys, values] = setup.options.kv_types();
        let variant = format!("K {keys}, V {values}, {arithmetic}{}", setup.terms.guest.map_or("", |_| ", for drafts"));
        // The graph has every setting that the model's results depend on.
        let graph = setup.raw.adapters.plain.as_ref().unwrap_or(&setup.raw.graph);
        let all = format!(
            "{ARITHMETIC}\n{model}\n{variant}\n{:?}\n{:?}",
            setup.first_stamps.clone().unwrap_or_else(|| file.stamps()),
            Graph { exports: false, ..Graph::clone(graph) }
        );
        let owner = setup.options.cache_owner;
        let variant = owner.label().map_or(variant.clone(), |label| format!("{variant}, for {label}"));
        Ok(Self { model, root: owner.root(Key::root(all.as_bytes())), variant })
    }
}
