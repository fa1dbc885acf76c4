//! Matrices with their biases, whether a file keeps them apart or fused.

use outcore_ops::layout::STRIP;
use outcore_ops::{Graph, Matrix, Value, Vector, VectorId};

use crate::Error;
use crate::source::Source;

/// A matrix, or a stack of experts' matrices, and a bias if the file has one.
pub(crate) struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

/// Operations on rows take four values at a time.
pub(super) fn check_fours(what: &str, width: usize) -> Result<(), Error> {
    if width.is_multiple_of(4) {
        Ok(())
    } else {
        Err(Error::Unsupported(format!("{what} of {width} values, no multiple of 4")))
    }
}

impl Linear {
    pub fn load(source: &Source<'_>, name: &str, inputs: usize, outputs: usize) -> Result<Self, Error> {
        Self::stack(source, name, inputs, outputs, 1)
    }

    pub fn stack(source: &Source<'_>, name: &str, inputs: usize, outputs: usize, stack: usize) -> Result<Self, Error> {
        let matrix = source.stack(name, inputs, outputs, stack)?;
        let bias = format!("{name}.bias");
        let bias = source.has(&bias).then(|| check_fours(&bias, outputs).and(source.vectors(&bias, outputs, stack)));
        Ok(Self { matrix, bias: bias.transpose()? })
    }

    /// A grouped matrix, of which each group has so many inputs and outputs. The file may hold it as a stack.
    pub fn grouped(
        source: &Source<'_>,
        name: &str,
        inputs: usize,
        outputs: usize,
        groups: usize,
    ) -> Result<Self, Error> {
        let matrix = match source.tensor(name)?.stack {
            1 => source.matrix(name, inputs, groups * outputs)?,
            _ => source.stack(name, inputs, outputs, groups)?,
        };
        if !outputs.is_multiple_of(STRIP) {
            let name = &matrix.name;
            let cause = format!("a matrix, {name}, with {outputs} outputs for each group (not a multiple of {STRIP})");
            return Err(Error::Unsupported(cause));
        }
        Ok(Self { matrix: matrix.grouped(groups), bias: None })
    }

    /// Matrices with these names and outputs, or the rows of one that is called `fused`.
    pub fn split<const COUNT: usize>(
        source: &Source<'_>,
        fused: &str,
        parts: [(&str, usize); COUNT],
        [inputs, stack]: [usize; 2],
    ) -> Result<[Self; COUNT], Error> {
        let all = parts.iter().fold(0_usize, |sum, (_, outputs)| sum.saturating_add(*outputs));
        let mut end = 0;
        let whole = source.has(fused).then(|| Self::stack(source, fused, inputs, all, stack)).transpose()?;
        let part = |(name, outputs): (&str, usize)| {
            let Some(Self { matrix, bias }) = &whole else { return Self::stack(source, name, inputs, outputs, stack) };
            if bias.is_some() && (stack > 1 || !outputs.is_multiple_of(4)) {
                return Err(Error::Unsupported(format!("a bias on {}", matrix.name)));
            }
            end += outputs;
            let bias = bias.clone().map(|bias| Vector { start: end - outputs, length: outputs, ..bias });
            Ok(Self { matrix: matrix.rows_of(all, end - outputs..end), bias })
        };
        let parts = parts.into_iter().map(part).collect::<Result<Vec<_>, _>>()?;
        Ok(parts.try_into().ok().expect("each part gives one"))
    }

    pub fn apply(self, graph: &mut Graph, x: Value) -> Value {
        matmul_all(graph, vec![self], x, None)[0]
    }
}

/// The matrices come first, so that they run side by side.
pub(crate) fn matmul_all(graph: &mut Graph, linears: Vec<Linear>, x: Value, routing: Option<Value>) -> Vec<Value> {
    let matmul = |Linear { matrix, bias }| {
        let matrix = graph.matrix(matrix);
        (graph.matmul(x, matrix, routing), bias.map(|bias| graph.vector(bias)))
    };
    let projected: Vec<(Value, Option<VectorId>)> = linears.into_iter().map(matmul).collect();
    projected.into_iter().map(|(x, bias)| bias.map_or(x, |bias| graph.bias(x, bias, routing))).collect()
}
