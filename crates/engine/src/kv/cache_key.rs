//! All that decides a page's bits, beside its tokens.

use outcore_memory::Key;
use outcore_ops::{DEFINITIONS_HASH, Encoder};

use crate::error::Error;
use crate::model::Model;
use crate::options::{Numerics, Options};
use crate::runtime::ModelDevice;

/// What a model's pages are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Answers,
    /// These may be inexact, and so serve nothing else.
    Drafts,
}

/// The root of one model's prefix tree.
#[derive(Clone, Debug)]
pub(crate) struct CacheKey {
    /// It changes with any byte of the model's files, with its graph and KV types, with the code that defines results,
    /// with the kernels where their bits are their own, and with the cache's owner.
    pub root: Key,
    /// The KV types, the arithmetic and the owner, for people.
    pub variant: String,
}

impl CacheKey {
    /// `stamps` stand for the bytes of the model's files. The device's kernels must have been settled.
    pub fn new(
        model: &Model,
        stamps: &[i64],
        device: &ModelDevice,
        options: &Options,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let mut encoder = Encoder::default();
        encoder.text(DEFINITIONS_HASH).text(model.fingerprint()?);
        encoder.list(stamps, |encoder, &stamp| encoder.word(stamp as u64));
        // Each adapter narrows the root by its own fingerprint.
        encoder.graph(model.adapters.plain.as_ref().unwrap_or(model.whole_graph()));
        encoder.word(purpose as u64);
        // A row of input stands for the host's code, which reads and dequantizes embeddings and vectors.
        let mut input = vec![0.0; model.graph.input_width()];
        model.input(model.vocabulary() as u32 / 2, std::iter::empty(), None, &mut input)?;
        let width = model.graph.embeddings().map(|table| table.width).sum();
        encoder.list(&input[..width], |encoder, value| encoder.word(value.to_bits().into()));

        let arithmetic = match device.with_own_bits() {
            None => "portable".into(),
            Some(gpu) => {
                // The release stands for the code that chooses among the kernels.
                gpu.encode_kernels(encoder.text(env!("CARGO_PKG_VERSION")));
                let card = gpu.description();
                match options.numerics {
                    Numerics::Fast => "fast".into(),
                    _ => format!("exact on {}, {}, with {}", card.name, card.driver, gpu.features()),
                }
            }
        };
        encoder.text(&arithmetic);

        let [keys, values] = options.kv_types();
        let users = [(purpose == Purpose::Drafts).then_some("drafts"), options.cache_owner.label()];
        let users: String = users.into_iter().flatten().map(|user| format!(", for {user}")).collect();
        let root = options.cache_owner.root(Key::root(&encoder.finish()));
        Ok(Self { root, variant: format!("K {keys}, V {values}, {arithmetic}{users}") })
    }
}
