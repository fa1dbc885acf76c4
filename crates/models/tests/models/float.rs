//! A graph in plain f32. The kernels round activations, which would hide a small mistake in a graph; this does not.

use outcore_formats::ModelFile;
use outcore_ops::{Attention, Graph, Norm, Op, Pairing};

type Rows = Vec<Vec<f32>>;

struct Model<'a> {
    file: &'a ModelFile,
    graph: &'a Graph,
}

/// The logits after each of `tokens`.
pub fn logits(file: &ModelFile, graph: &Graph, tokens: &[usize]) -> Rows {
    let model = Model { file, graph };
    let mut values: Vec<Rows> = Vec::new();
    for op in &graph.ops {
        values.push(model.apply(op, &values, tokens));
    }
    values.pop().unwrap()
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let most = scores.iter().copied().fold(f32::MIN, f32::max);
    let sum: f32 = scores.iter().map(|score| (score - most).exp()).sum();
    scores.iter().map(|score| (score - most).exp() / sum).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn pairwise(a: &Rows, b: &Rows, combine: impl Fn(f32, f32) -> f32) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect()).collect()
}

fn weighted_sum<'a>(terms: impl Iterator<Item = (f32, &'a [f32])>) -> Vec<f32> {
    terms.fold(Vec::new(), |mut sum, (weight, row)| {
        sum.resize(row.len(), 0.0);
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        sum
    })
}

/// A row for each slot: the expert, and its weight.
fn route(scores: &[f32], used: usize) -> Rows {
    let mut experts: Vec<usize> = (0..scores.len()).collect();
    experts.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let weights = softmax(&experts[..used].iter().map(|&expert| scores[expert]).collect::<Vec<_>>());
    experts.iter().zip(weights).map(|(&expert, weight)| vec![expert as f32, weight]).collect()
}

impl Model<'_> {
    fn apply(&self, op: &Op, values: &[Rows], tokens: &[usize]) -> Rows {
        match *op {
            Op::Input => {
                let (table, scale) = (self.read(&self.graph.embedding.name), self.graph.embedding.scale);
                tokens.iter().map(|&token| table[token].iter().map(|value| value * scale).collect()).collect()
            }
            Op::Norm { input, norm } => values[input.0].iter().map(|row| self.norm(row, norm)).collect(),
            Op::Project { input, matrix, routing } => {
                let (input, matrix) = (&values[input.0], &self.graph.matrices[matrix.0]);
                let weights = self.read(&matrix.name);
                let count = routing.map_or(input.len(), |routing| values[routing.0].len());
                let project = |slot: usize| {
                    let expert = routing.map_or(0, |routing| values[routing.0][slot][0] as usize);
                    let rows = &weights[expert * matrix.rows..][..matrix.rows];
                    rows.iter().map(|row| dot(row, &input[slot * input.len() / count])).collect()
                };
                (0..count).map(project).collect()
            }
            Op::Attend(attention) => self.attend(attention, values),
            Op::Gate { gate, up } => {
                pairwise(&values[gate.0], &values[up.0], |gate, up| gate / (1.0 + (-gate).exp()) * up)
            }
            Op::Route { logits, used } => values[logits.0].iter().flat_map(|scores| route(scores, used)).collect(),
            Op::Mix { input, routing } => {
                let slots: Vec<_> =
                    values[routing.0].iter().zip(&values[input.0]).map(|(slot, row)| (slot[1], &row[..])).collect();
                slots.chunks(slots.len() / tokens.len()).map(|slots| weighted_sum(slots.iter().copied())).collect()
            }
            Op::Add { base, delta, scale } => {
                pairwise(&values[base.0], &values[delta.0], |base, delta| base + delta * scale)
            }
            Op::Pick { input } => values[input.0].clone(),
        }
    }

    fn read(&self, name: &str) -> Rows {
        let tensor = self.file.tensor(name).unwrap();
        let mut values = vec![0.0; tensor.columns * tensor.rows * tensor.stack];
        self.file.read_f32(tensor, 0..tensor.rows * tensor.stack, &mut values).unwrap();
        values.chunks(tensor.columns).map(Vec::from).collect()
    }

    fn norm(&self, row: &[f32], norm: Norm) -> Vec<f32> {
        let scale = norm.gain / (dot(row, row) / row.len() as f32 + norm.epsilon).sqrt();
        let weights = self.read(&self.graph.vectors[norm.weight.0].name).remove(0);
        row.iter().zip(weights).map(|(value, weight)| value * scale * weight).collect()
    }

    /// For each position, its heads after their norm and rotation.
    fn rotated(&self, rows: &Rows, norm: Option<Norm>) -> Vec<Rows> {
        let (rope, size) = (&self.graph.rope, self.graph.rope.width());
        let rotate = |position: usize, head: &[f32]| {
            let mut head = norm.map_or_else(|| head.to_vec(), |norm| self.norm(head, norm));
            for (pair, frequency) in rope.frequencies.iter().enumerate() {
                let (a, b) =
                    if rope.pairing == Pairing::Adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + size / 2) };
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
            head.iter().map(|value| value * rope.magnitude).collect()
        };
        rows.iter()
            .enumerate()
            .map(|(position, row)| row.chunks(size).map(|head| rotate(position, head)).collect())
            .collect()
    }

    fn attend(&self, Attention { query, key, value, heads, .. }: Attention, values: &[Rows]) -> Rows {
        let queries = self.rotated(&values[query.0], heads.query_norm);
        let keys = self.rotated(&values[key.0], heads.key_norm);
        let attend = |position: usize, head: usize| {
            let kv = head / (heads.queries / heads.kv);
            let scores = keys[..=position].iter().map(|key| dot(&queries[position][head], &key[kv]) * heads.scale);
            let history = values[value.0].iter().map(|row| &row[kv * heads.size..][..heads.size]);
            weighted_sum(softmax(&scores.collect::<Vec<_>>()).into_iter().zip(history))
        };
        (0..queries.len())
            .map(|position| (0..heads.queries).flat_map(|head| attend(position, head)).collect())
            .collect()
    }
}
