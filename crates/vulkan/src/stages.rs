//! Fuses a graph's operations into stages, and finds those that can run side by side. A barrier costs as much as a
//! small kernel.

use std::collections::HashSet;

use outcore_ops::{DeltaNet, Graph, MatrixId, Norm, Op, Value};

use crate::Features;
use crate::program::Form;

/// Where a pass over rows gets them.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a graph has few passes, and they are copied")]
pub enum Source {
    WeightLoad(Value),
    Op(Op),
    /// Finishes the attention whose result is the pass's.
    Fold,
}

/// One pass over rows: a source, then perhaps a residual sum, then perhaps a norm.
#[derive(Clone, Copy, Debug)]
pub struct RowPass {
    pub source: Source,
    /// With the scale and the gain.
    pub add: Option<(Value, [f32; 2])>,
    /// With the value before the norm, if something else reads that.
    pub norm: Option<(Norm, Option<Value>)>,
    pub result: Value,
}

impl RowPass {
    pub fn inputs(&self) -> Vec<Value> {
        let read = match self.source {
            Source::WeightLoad(input) => vec![input],
            Source::Op(op) => op.inputs(),
            Source::Fold => vec![self.result],
        };
        read.into_iter().chain(self.add.map(|(base, _)| base)).collect()
    }

    fn results(&self) -> impl Iterator<Item = Value> + use<> {
        [self.result].into_iter().chain(self.norm.and_then(|(_, kept)| kept))
    }
}

/// Matrices with one input, which run side by side.
#[derive(Clone, Debug)]
pub struct Product {
    pub input: Value,
    /// What makes the input, if that has yet to run. It may run inside the matrices' kernels.
    pub pass: Option<RowPass>,
    pub routing: Option<Value>,
    pub targets: Vec<(MatrixId, Value)>,
}

#[derive(Clone, Debug)]
pub enum Stage {
    Rows(RowPass),
    Project(Product),
    Attend { result: Value },
    Recur { net: DeltaNet, result: Value },
    Route { result: Value },
}

impl Stage {
    pub fn results(&self) -> Vec<Value> {
        match self {
            Self::Rows(pass) => pass.results().collect(),
            Self::Project(Product { pass, targets, .. }) => {
                targets.iter().map(|&(_, result)| result).chain(pass.iter().flat_map(RowPass::results)).collect()
            }
            Self::Attend { result } | Self::Recur { result, .. } | Self::Route { result } => vec![*result],
        }
    }

    fn inputs(&self, graph: &Graph) -> Vec<Value> {
        match self {
            Self::Rows(pass) => pass.inputs(),
            Self::Project(Product { input, pass, routing, .. }) => {
                pass.map_or(vec![*input], |pass| pass.inputs()).into_iter().chain(*routing).collect()
            }
            Self::Attend { result } => [graph.ops[result.0].inputs(), vec![graph.layer(*result).owner]].concat(),
            Self::Recur { result, .. } => graph.ops[result.0].inputs(),
            // It may hand the experts' input to the CPU.
            Self::Route { result } => {
                let is_routed = |op: &&Op| matches!(op, Op::MatMul { routing: Some(_), .. });
                let experts = graph.ops[result.0..].iter().find(is_routed);
                [&graph.ops[result.0]].into_iter().chain(experts).flat_map(Op::inputs).collect()
            }
        }
    }
}

/// The stages in order, in groups whose members need nothing of each other.
pub fn of(graph: &Graph, features: Features) -> Vec<Vec<Stage>> {
    let mut groups: Vec<Vec<Stage>> = Vec::new();
    for stage in fuse(graph, features) {
        let inputs = stage.inputs(graph);
        let is_apart = |group: &&mut Vec<Stage>| group.iter().flat_map(Stage::results).all(|it| !inputs.contains(&it));
        match groups.last_mut().filter(is_apart) {
            Some(group) => group.push(stage),
            None => groups.push(vec![stage]),
        }
    }
    groups
}

fn fuse(graph: &Graph, features: Features) -> Vec<Stage> {
    let mut readers = vec![0; graph.ops.len()];
    graph.ops.iter().flat_map(Op::inputs).for_each(|value| readers[value.0] += 1);
    let takes_encoded = |op: &Op| match *op {
        Op::MatMul { input, matrix, .. } => {
            (Form::taken_by(graph.matrices[matrix.0].kind, features) != Form::Floats).then_some(input)
        }
        _ => None,
    };
    let encoded: HashSet<Value> = graph.ops.iter().filter_map(takes_encoded).collect();

    let mut stages = Vec::new();
    for (index, &op) in graph.ops.iter().enumerate() {
        let result = Value(index);
        let pass = |source| RowPass { source, add: None, norm: None, result };
        let open = |pass: &RowPass, value: Value| {
            let closed = pass.norm.is_some() || matches!(pass.source, Source::Fold);
            pass.result == value && !closed && !encoded.contains(&value)
        };
        match (op, stages.last_mut()) {
            (Op::Input, _) => {}
            (Op::Add { base, delta, scale, gain }, Some(Stage::Rows(last)))
                if open(last, delta) && last.add.is_none() && readers[delta.0] == 1 =>
            {
                *last = RowPass { add: Some((base, [scale, gain])), result, ..*last };
            }
            (Op::Add { base, delta, scale, gain }, _) => {
                stages
                    .push(Stage::Rows(RowPass { add: Some((base, [scale, gain])), ..pass(Source::WeightLoad(delta)) }));
            }
            (Op::Norm { input, norm }, Some(Stage::Rows(last))) if open(last, input) => {
                *last = RowPass { norm: Some((norm, (readers[input.0] > 1).then_some(input))), result, ..*last };
            }
            (Op::Norm { input, norm }, _) => {
                stages.push(Stage::Rows(RowPass { norm: Some((norm, None)), ..pass(Source::WeightLoad(input)) }));
            }
            (Op::MatMul { input, matrix, routing }, Some(Stage::Project(last)))
                if (input, routing) == (last.input, last.routing) =>
            {
                last.targets.push((matrix, result));
            }
            (Op::MatMul { input, matrix, routing }, last) => {
                let pass =
                    if let Some(Stage::Rows(pass)) = last { Some(*pass).filter(|it| it.result == input) } else { None };
                stages.truncate(stages.len() - usize::from(pass.is_some()));
                stages.push(Stage::Project(Product { input, pass, routing, targets: vec![(matrix, result)] }));
            }
            (Op::Attend(_), _) => stages.extend([Stage::Attend { result }, Stage::Rows(pass(Source::Fold))]),
            (Op::Recur(net), _) => stages.push(Stage::Recur { net, result }),
            (Op::Route { .. }, _) => stages.push(Stage::Route { result }),
            _ => stages.push(Stage::Rows(pass(Source::Op(op)))),
        }
        // Only a pass over rows encodes.
        if encoded.contains(&result) && matches!(op, Op::Input | Op::MatMul { .. } | Op::Recur(_)) {
            stages.push(Stage::Rows(pass(Source::WeightLoad(result))));
        }
    }
    stages
}
