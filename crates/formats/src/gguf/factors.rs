//! The tensors that llama.cpp's converter writes beside a matrix of NVFP4 or F8_E4M3.
//!
//! `.scale` multiplies the matrix, or each expert's, and the view has it in the blocks. `.input_scale` is for
//! activations of 4 or 8 bits with one scale. Ours have a scale for each 32 values, and so need none.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::Tensor;
use crate::source::Source;

/// A `.scale` that does not fit its matrix stays, and the model then refuses it.
pub(super) fn absorb(tensors: &mut Vec<Tensor>) {
    let scales: HashMap<String, Tensor> =
        tensors.iter().filter(|it| it.name.ends_with(".scale")).map(|it| (it.name.clone(), it.clone())).collect();
    let mut absorbed = HashSet::new();
    for Tensor { name, stack, source, .. } in tensors.iter_mut() {
        let (Source::Factored { factors, .. }, Some(stem)) = (source, name.strip_suffix(".weight")) else { continue };
        let fits = |scale: &&Tensor| scale.rows * scale.stack == 1 && [1, *stack].contains(&scale.columns);
        if let Some(scale) = scales.get(&format!("{stem}.scale")).filter(fits) {
            *factors = Some(Arc::new(scale.clone()));
            absorbed.insert(scale.name.clone());
        }
        absorbed.insert(format!("{stem}.input_scale"));
    }
    tensors.retain(|tensor| !absorbed.contains(&tensor.name));
}
