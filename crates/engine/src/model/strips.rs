//! From the rows of a model's file to the strips that kernels read.

use outcore_ops::layout::repack;
use outcore_ops::{Error, Matrix, packing};

/// Turns whole rows, as a file stores them, into a matrix's strips.
pub(crate) fn arrange(matrix: &Matrix, stored: &[u8], strips: &mut [u8]) -> Result<(), Error> {
    let Matrix { kind, columns, ref name, .. } = *matrix;
    let changed = |_| Error::Device(format!("{name} changed while the model was loading\n  load it again"));
    match matrix.packing {
        Some(room) => packing::pack(kind, columns, room, stored, strips).map_err(changed)?,
        None => repack(kind, columns, stored, strips),
    }
    Ok(())
}
