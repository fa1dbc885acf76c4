//! Hyper-connections, pools and sparse attention in plain f32.

use outcore_ops::{
    Convolution, Indexer, MixWeights, Op, Pairing, Pooling, RopeId, SparseAttention, SpreadWeights, StreamOp, Value,
};

use crate::float::{Model, Rows, dot, sigmoid, softmax, weighted_sum};

fn concat(parts: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    parts.flatten().collect()
}

impl Model<'_> {
    /// One token's row of an operation's result.
    pub fn row_at(&self, op: &Op, values: &[Rows], position: usize) -> Vec<f32> {
        match *op {
            Op::Rotate { input, rope, size, start } => {
                concat(values[input.0][position].chunks(size).map(|head| self.rotated(head, rope, start, position)))
            }
            Op::Streams { op, count } => self.streams(op, count, &|value| values[value.0][position].clone()),
            Op::Convolve(convolution) => self.convolve(convolution, values, position),
            Op::Pool(pooling) => self.pool(pooling, values, position),
            Op::CacheLines(_) => Vec::new(),
            Op::Index(indexer) => self.index(indexer, values, position),
            Op::AttendSparse(layer) => self.attend_sparse(layer, values, position),
            _ => unreachable!("{op:?} is for float.rs"),
        }
    }

    fn rotated(&self, head: &[f32], RopeId(rope): RopeId, start: usize, position: usize) -> Vec<f32> {
        let rope = &self.graph.ropes[rope];
        let mut turned = head.to_vec();
        for (pair, frequency) in rope.frequencies.iter().enumerate() {
            let [a, b] = match rope.pairing {
                Pairing::Adjacent => [2 * pair, 2 * pair + 1].map(|at| start + at),
                Pairing::Halves => [pair, pair + rope.frequencies.len()].map(|at| start + at),
            };
            let (sin, cos) = ((position as f32 - rope.lag as f32) * frequency).sin_cos();
            turned[a] = (head[a] * cos - head[b] * sin) * rope.magnitude;
            turned[b] = (head[a] * sin + head[b] * cos) * rope.magnitude;
        }
        turned
    }

    fn streams(&self, op: StreamOp, count: usize, row: &dyn Fn(Value) -> Vec<f32>) -> Vec<f32> {
        let apart = |value: Value| -> Rows { row(value).chunks(row(value).len() / count).map(Vec::from).collect() };
        let sum =
            |weights: Vec<f32>, rows: &Rows| weighted_sum(weights.into_iter().zip(rows.iter().map(Vec::as_slice)));
        match op {
            StreamOp::Repeat { input } => row(input).repeat(count),
            StreamOp::Mix { streams, weights: MixWeights::One } => sum(vec![1.0; count], &apart(streams)),
            StreamOp::Mix { streams, weights: MixWeights::Weighed(weights) } => sum(row(weights), &apart(streams)),
            StreamOp::Mix { streams, weights: MixWeights::Gates(gates) } => {
                let gated = |(stream, gates): (Vec<f32>, Vec<f32>)| {
                    stream.iter().zip(gates).map(|(x, gate)| x * sigmoid(gate)).collect()
                };
                sum(vec![1.0; count], &apart(streams).into_iter().zip(apart(gates)).map(gated).collect())
            }
            StreamOp::Spread { streams, delta, weights } => {
                let rows = [apart(streams), vec![row(delta)]].concat();
                let weights_for = |target: usize| match weights {
                    SpreadWeights::Gates(gates) => (0..count)
                        .map(|source| f32::from(source == target))
                        .chain([2.0 * sigmoid(row(gates)[target])])
                        .collect(),
                    SpreadWeights::Weighed(weights) => {
                        (2..2 + count).chain([1]).map(|line| row(weights)[line * count + target]).collect()
                    }
                };
                concat((0..count).map(|target| sum(weights_for(target), &rows)))
            }
            StreamOp::Weigh(weighing) => {
                let [scales, biases] = [weighing.scales, weighing.biases].map(|vector| self.vector(vector));
                let logit = |(at, x): (usize, f32)| x * scales[(at / count).min(2)] + biases[at];
                let logits: Vec<f32> = row(weighing.logits).into_iter().enumerate().map(logit).collect();
                let mut lines = logits.chunks(count);
                let inputs = lines.next().into_iter().flatten().map(|&x| sigmoid(x) + weighing.epsilon);
                let shares = lines.next().into_iter().flatten().map(|&x| 2.0 * sigmoid(x));
                let matrix = sinkhorn(lines.map(softmax).collect(), weighing.iterations, weighing.epsilon);
                inputs.chain(shares).chain(matrix.concat()).collect()
            }
            StreamOp::Match { keys, queries, value } => {
                concat(apart(keys).iter().zip(apart(queries)).map(|(key, query)| {
                    let score = dot(key, &query) / (key.len() as f32).sqrt();
                    row(value).iter().map(|x| x * sigmoid(score.abs().max(1e-6).sqrt().copysign(score))).collect()
                }))
            }
        }
    }

    fn convolve(
        &self,
        Convolution { rows, weights, taps, dilation }: Convolution,
        values: &[Rows],
        position: usize,
    ) -> Vec<f32> {
        let column = |(column, weights): (usize, &[f32])| {
            let input =
                |back: usize| position.checked_sub(back * dilation).map_or(0.0, |at| values[rows.input.0][at][column]);
            let sum: f32 = weights.iter().rev().enumerate().map(|(back, weight)| weight * input(back)).sum();
            sum * sigmoid(sum)
        };
        self.vector(weights).chunks(taps).enumerate().map(column).collect()
    }

    fn pool(&self, Pooling { rows, gates, group, overlaps }: Pooling, values: &[Rows], position: usize) -> Vec<f32> {
        let input = &values[rows.input.0];
        let all = input[0].len();
        let width = if overlaps { all / 2 } else { all };
        if !(position + 1).is_multiple_of(group) {
            return vec![0.0; width];
        }
        let start = position + 1 - group;
        let earlier = (start.saturating_sub(group)..start).filter(|_| overlaps).map(|at| (at, 0));
        let members: Vec<(usize, usize)> = earlier.chain((start..=position).map(|at| (at, all - width))).collect();
        let gates = gates.map(|gates| (&values[gates.rows.input.0], self.vector(gates.biases)));
        let column = |column: usize| {
            let logit = |&(at, first): &(usize, usize)| {
                gates.as_ref().map_or(0.0, |(gates, biases)| {
                    gates[at][first + column] + biases[at % group * all + first + column]
                })
            };
            let weights = softmax(&members.iter().map(logit).collect::<Vec<_>>());
            members.iter().zip(weights).map(|(&(at, first), weight)| weight * input[at][first + column]).sum()
        };
        (0..width).map(column).collect()
    }

    /// The chosen groups, best first.
    fn index(
        &self,
        Indexer { queries, weights, cache, chosen, .. }: Indexer,
        values: &[Rows],
        position: usize,
    ) -> Vec<f32> {
        let cache = self.graph.line_cache(cache);
        let score = |key: &Vec<f32>| -> f32 {
            let weight = |head: usize| weights.map_or(1.0, |weights| values[weights.0][position][head]);
            let heads = values[queries.0][position].chunks(key.len()).enumerate();
            heads.map(|(head, query)| weight(head) * dot(query, key).max(0.0)).sum()
        };
        let keys = values[cache.keys.0][..=position].iter().skip(cache.stride - 1).step_by(cache.stride);
        let mut scores: Vec<(usize, f32)> = keys.map(score).enumerate().collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        scores.iter().take(chosen).map(|(group, _)| *group as f32).collect()
    }

    fn attend_sparse(&self, layer: SparseAttention, values: &[Rows], position: usize) -> Vec<f32> {
        let is_chosen = |at: &usize| {
            let Some((selection, Op::Index(indexer))) = layer.selection.map(|it| (it, self.graph.ops[it.0])) else {
                return true;
            };
            let group = self.graph.line_cache(indexer.cache).stride;
            at / group == (position + 1) / group || values[selection.0][position].contains(&((at / group) as f32))
        };
        let mut lines: Vec<[&Vec<f32>; 2]> = Vec::new();
        if let Some(window) = layer.window {
            lines.extend(values[window.input.0][..=position].iter().rev().take(window.slots).map(|line| [line; 2]));
        }
        if let Some(cache) = layer.cache.map(|cache| self.graph.line_cache(cache)) {
            let ends = (cache.stride - 1..=position).step_by(cache.stride).filter(is_chosen);
            lines.extend(
                ends.map(|at| [cache.keys, cache.values.unwrap_or(cache.keys)].map(|side| &values[side.0][at])),
            );
        }
        let heads = layer.heads;
        let sinks = heads.sinks.map(|sinks| self.vector(sinks));
        concat(values[layer.query.0][position].chunks(heads.size).enumerate().map(|(head, query)| {
            let kv = head / (heads.queries / heads.kv) * heads.size;
            let scores = lines.iter().map(|[key, _]| dot(query, &key[kv..]) * heads.scale);
            let scores: Vec<f32> = scores.chain(sinks.as_ref().map(|sinks| sinks[head])).collect();
            weighted_sum(softmax(&scores).into_iter().zip(lines.iter().map(|[_, value]| &value[kv..][..heads.size])))
        }))
    }
}

fn sinkhorn(mut matrix: Rows, iterations: usize, epsilon: f32) -> Rows {
    matrix.iter_mut().flatten().for_each(|x| *x += epsilon);
    for iteration in 0..iterations {
        for row in matrix.iter_mut().filter(|_| iteration > 0) {
            let sum: f32 = row.iter().sum();
            row.iter_mut().for_each(|x| *x /= sum + epsilon);
        }
        for column in 0..matrix.len() {
            let sum: f32 = matrix.iter().map(|row| row[column]).sum();
            matrix.iter_mut().for_each(|row| row[column] /= sum + epsilon);
        }
    }
    matrix
}
