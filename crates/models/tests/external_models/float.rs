//! A graph in plain f32. The kernels round activations, which would hide a small mistake in a graph; this does not.

use outcore_formats::ModelFile;
use outcore_ops::{Activation, Attention, Graph, Heads, Norm, NormForm, Op, Pairing, VectorId};
use outcore_ops::{Convolved, Decay, HeadOrder, Recurrence, RecurrentHeads, Rule};
use outcore_ops::{RoutingInputs, RoutingRule, Scoring};

pub type Rows = Vec<Vec<f32>>;

pub struct Model<'a> {
    file: &'a ModelFile,
    pub graph: &'a Graph,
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

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn gated(activation: Activation, x: f32, up: f32) -> f32 {
    match activation {
        Activation::Silu => x * sigmoid(x) * up,
        Activation::Gelu => 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044715 * x.powi(3))).tanh()) * up,
        Activation::Sigmoid => sigmoid(x) * up,
        Activation::Identity => x * up,
        Activation::ClampedSilu => x.min(7.0) * sigmoid(1.702 * x.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
        Activation::Relu => x.max(0.0) * up,
        Activation::Softplus => x.exp().ln_1p() * up,
        Activation::LimitedSilu(limit) => gated(Activation::Silu, x.min(limit), up.clamp(-limit, limit)),
    }
}

/// Each value in a short row of `a` serves a run of `b`'s.
fn pairwise(a: &Rows, b: &Rows, combine: impl Fn(f32, f32) -> f32) -> Rows {
    let row = |a: &[f32], b: &[f32]| (0..b.len()).map(|at| combine(a[at * a.len() / b.len()], b[at])).collect();
    a.iter().zip(b).map(|(a, b)| row(a, b)).collect()
}

pub fn weighted_sum<'a>(terms: impl Iterator<Item = (f32, &'a [f32])>) -> Vec<f32> {
    terms.fold(Vec::new(), |mut sum, (weight, row)| {
        sum.resize(row.len(), 0.0);
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        sum
    })
}

fn best_first(keys: &[f32]) -> Vec<usize> {
    let mut indexes: Vec<usize> = (0..keys.len()).collect();
    indexes.sort_by(|&a, &b| keys[b].total_cmp(&keys[a]));
    indexes
}

/// A row for each slot: the expert, and its weight.
fn route(logits: &[f32], used: usize, rule: RoutingRule, inputs: RoutingInputs<&[f32], &[f32]>) -> Rows {
    let plus = |row: &[f32], bias: Option<&[f32]>| -> Vec<f32> {
        row.iter().enumerate().map(|(at, x)| x + bias.map_or(0.0, |bias| bias[at])).collect()
    };
    let logits = plus(logits, inputs.bias);
    let scores: Vec<f32> = match rule.scoring {
        Scoring::Softmax => softmax(&logits),
        Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        Scoring::SqrtSoftplus => logits.iter().map(|x| x.exp().ln_1p().sqrt()).collect(),
    };
    let keys = plus(&scores, inputs.selection_bias);
    let mut experts = inputs.given.map_or(best_first(&keys), |given| given.iter().map(|&it| it as usize).collect());
    if let (Some(groups), None) = (rule.groups, inputs.given) {
        let size = keys.len() / groups.count;
        let key = |group: &[f32]| best_first(group)[..=usize::from(groups.sums_two)].iter().map(|&at| group[at]).sum();
        let best = best_first(&keys.chunks(size).map(key).collect::<Vec<f32>>());
        experts.retain(|expert| best[..groups.used].contains(&(expert / size)));
    }
    experts.truncate(used);
    let sum: f32 = if rule.normalized { experts.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    experts.iter().map(|&expert| vec![expert as f32, scores[expert] / sum * rule.scale]).collect()
}

impl Model<'_> {
    fn apply(&self, op: &Op, values: &[Rows], tokens: &[usize]) -> Rows {
        let width = self.graph.values[values.len()].width;
        match *op {
            Op::Input => {
                let mut rows = vec![Vec::new(); tokens.len()];
                for table in self.graph.embeddings() {
                    let weights = self.read(&table.name, &[]);
                    for (position, row) in rows.iter_mut().enumerate() {
                        let end = row.len() + table.width;
                        let own =
                            table.rows(tokens[position] as u32, tokens[..position].iter().rev().map(|&id| id as u32));
                        row.extend(own.into_iter().flat_map(|own| &weights[own]).map(|x| x * table.scale));
                        row.resize(end, 0.0);
                    }
                }
                rows
            }
            Op::Slice { input, start } => values[input.0].iter().map(|row| row[start..][..width].to_vec()).collect(),
            Op::Bias { input, bias, routing } => {
                let (bias, count) = (self.vector(bias), values[input.0].len());
                let expert = |slot: usize| routing.map_or(0, |routing| values[routing.0][slot][0] as usize);
                let rows = (0..count).map(|slot| bias[expert(slot) * width..][..width].to_vec()).collect();
                pairwise(&values[input.0], &rows, |x, bias| x + bias)
            }
            Op::Cap { input, limit } => pairwise(&values[input.0], &values[input.0], |x, _| limit * (x / limit).tanh()),
            Op::Recur(net) => self.recur(net, values),
            Op::Norm { input, norm, form } => values[input.0].iter().map(|row| self.norm_as(row, norm, form)).collect(),
            Op::Rotate { .. }
            | Op::Streams { .. }
            | Op::Convolve(_)
            | Op::Pool(_)
            | Op::CacheLines(_)
            | Op::Index(_)
            | Op::AttendSparse(_) => (0..tokens.len()).map(|position| self.row_at(op, values, position)).collect(),
            Op::MatMul { input, matrix, routing } => {
                let (input, matrix) = (&values[input.0], &self.graph.matrices[matrix.0]);
                let weights = self.read(&matrix.name, &matrix.parts);
                let count = routing.map_or(input.len(), |routing| values[routing.0].len());
                let project = |slot: usize| {
                    let expert = routing.map_or(0, |routing| values[routing.0][slot][0] as usize);
                    let rows = &weights[expert * matrix.rows..][..matrix.rows];
                    let parts = input[slot * input.len() / count].chunks(matrix.columns);
                    let groups = rows.chunks(matrix.rows / matrix.groups).zip(parts);
                    groups.flat_map(|(rows, part)| rows.iter().map(|row| dot(row, part))).collect()
                };
                (0..count).map(project).collect()
            }
            Op::Attend(attention) if attention.heads.latent.is_some() => self.attend_latent(attention, values),
            Op::Attend(attention) => self.attend(attention, values),
            Op::Glu { gate, up, activation } => {
                pairwise(&values[gate.0], &values[up.0], |x, up| gated(activation, x, up))
            }
            Op::Route { logits, used, rule, inputs: RoutingInputs { bias, selection_bias, given } } => {
                let biases = [bias, selection_bias].map(|bias| bias.map(|bias| self.vector(bias)));
                let [bias, selection_bias] = biases.each_ref().map(Option::as_deref);
                let slots = |token: usize| {
                    let given = given.map(|given| &values[given.0][token][..]);
                    route(&values[logits.0][token], used, rule, RoutingInputs { bias, selection_bias, given })
                };
                (0..tokens.len()).flat_map(slots).collect()
            }
            Op::MoeCombine { input, routing, scales } => {
                let scales = scales.map(|scales| self.vector(scales));
                let weight = |slot: &Vec<f32>| slot[1] * scales.as_ref().map_or(1.0, |scales| scales[slot[0] as usize]);
                let slots: Vec<_> =
                    values[routing.0].iter().map(weight).zip(values[input.0].iter().map(Vec::as_slice)).collect();
                slots.chunks(slots.len() / tokens.len()).map(|slots| weighted_sum(slots.iter().copied())).collect()
            }
            Op::Add { base, delta, scale, gain } => {
                pairwise(&values[base.0], &values[delta.0], |base, delta| (base + delta * scale) * gain)
            }
            Op::Send { .. } | Op::Receive { .. } => unreachable!("a model is whole"),
            Op::PlaceRows { .. } | Op::ConvolveOutputs { .. } | Op::Concat { .. } => unreachable!("{op:?} only drafts"),
            Op::Shortlist(_) => unreachable!("a model gives all its logits"),
            Op::SelectRows { input } => values[input.0].clone(),
        }
    }

    pub fn vector(&self, VectorId(id): VectorId) -> Vec<f32> {
        let vector = &self.graph.vectors[id];
        let read = |name: &String| self.read(name, &[]).concat()[vector.start..][..vector.length].to_vec();
        vector.name.as_ref().map_or(vec![1.0; vector.length], read)
    }

    fn read(&self, name: &str, parts: &[(usize, std::ops::Range<usize>)]) -> Rows {
        let whole = self.file.tensor(name).unwrap().clone();
        let tensor = &parts.iter().fold(whole, |tensor, (period, part)| tensor.rows_of(*period, part.clone()));
        let mut values = vec![0.0; tensor.columns * tensor.rows * tensor.stack];
        self.file.read_f32(tensor, 0..tensor.rows * tensor.stack, &mut values).unwrap();
        values.chunks(tensor.columns).map(Vec::from).collect()
    }

    fn norm(&self, row: &[f32], norm: Norm) -> Vec<f32> {
        self.norm_as(row, norm, NormForm::WHOLE_ROW)
    }

    fn norm_as(&self, row: &[f32], norm: Norm, form: NormForm) -> Vec<f32> {
        let scaled = |group: &[f32]| {
            let mean = if form.centers { group.iter().sum::<f32>() / group.len() as f32 } else { 0.0 };
            let group: Vec<f32> = group.iter().map(|x| x - mean).collect();
            let scale = norm.gain / (dot(&group, &group) / group.len() as f32 + norm.epsilon).sqrt();
            group.into_iter().map(move |x| x * scale)
        };
        let weights = self.vector(norm.weight);
        row.chunks(row.len() / form.groups)
            .flat_map(scaled)
            .zip(weights.iter().cycle())
            .map(|(x, weight)| x * weight)
            .collect()
    }

    /// For each position, its heads after their norm and rotation: queries, keys or values, as `kind` counts them.
    fn prepared(&self, rows: &Rows, heads: Heads, kind: usize) -> Vec<Rows> {
        let (rope, size) = (&self.graph.ropes[heads.rope.0], heads.size);
        let rotate = |position: usize, head: &[f32]| {
            let mut head = heads.norms[kind].map_or_else(|| head.to_vec(), |norm| self.norm(head, norm));
            for (pair, frequency) in rope.frequencies.iter().enumerate().filter(|_| kind < 2) {
                let (a, b) = if rope.pairing == Pairing::Adjacent {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + rope.width() / 2)
                };
                let [sin, cos] = [f32::sin, f32::cos].map(|of| of(position as f32 * frequency) * rope.magnitude);
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
            if let Some(gain) = rope.query_gain.filter(|_| kind == 0) {
                head.iter_mut().for_each(|x| *x *= 1.0 + gain.strength * ((position / gain.period) as f32).ln_1p());
            }
            head
        };
        rows.iter()
            .enumerate()
            .map(|(position, row)| row.chunks(size).map(|head| rotate(position, head)).collect())
            .collect()
    }

    fn attend(&self, Attention { query, owner, heads, .. }: Attention, values: &[Rows]) -> Rows {
        let (queries, owner) = (self.prepared(&values[query.0], heads, 0), self.graph.layer(owner));
        let [keys, history] =
            [1, 2].map(|kind| self.prepared(&values[owner.appended.unwrap()[kind - 1].0], owner.heads, kind));
        let sinks = heads.sinks.map(|sinks| self.vector(sinks));
        let attend = |position: usize, head: usize| {
            let kv = head / (heads.queries / heads.kv);
            let seen = (position + 1).saturating_sub(heads.window.unwrap_or(usize::MAX))..position + 1;
            let scores = keys[seen.clone()].iter().map(|key| dot(&queries[position][head], &key[kv]) * heads.scale);
            let scores: Vec<f32> = scores.chain(sinks.as_ref().map(|sinks| sinks[head])).collect();
            weighted_sum(softmax(&scores).into_iter().zip(history[seen].iter().map(|row| &row[kv][..])))
        };
        (0..queries.len())
            .map(|position| (0..heads.queries).flat_map(|head| attend(position, head)).collect())
            .collect()
    }

    fn attend_latent(
        &self,
        Attention { query, rotary_query, appended, heads, .. }: Attention,
        values: &[Rows],
    ) -> Rows {
        let [latents, rotary_keys] = appended.unwrap().map(|value| &values[value.0]);
        let rotary = Heads { size: heads.size - heads.value_size(), ..heads };
        let rotary_queries = self.prepared(&values[rotary_query.unwrap().0], rotary, 0);
        let rotary_keys = self.prepared(rotary_keys, rotary, 1);
        let attend = |position: usize, head: usize| {
            let query = &values[query.0][position][head * heads.value_size()..];
            let score =
                |at: usize| dot(query, &latents[at]) + dot(&rotary_queries[position][head], &rotary_keys[at][0]);
            let scores: Vec<f32> = (0..=position).map(|at| score(at) * heads.scale).collect();
            weighted_sum(softmax(&scores).into_iter().zip(latents.iter().map(Vec::as_slice)))
        };
        (0..latents.len())
            .map(|position| (0..heads.queries).flat_map(|head| attend(position, head)).collect())
            .collect()
    }

    fn recur(&self, net: Recurrence, values: &[Rows]) -> Rows {
        let RecurrentHeads { keys, values: value_heads, key_size, value_size, order } = net.heads;
        let [bias, rate] = [net.decay_bias, net.decay_rate].map(|vector| self.vector(vector));
        let taps = net.lines.map(|line| self.vector(line.taps));
        let (conv_bias, skip) = match net.rule {
            Rule::Mamba { conv_bias, skip } => (conv_bias.map(|bias| self.vector(bias)), Some(self.vector(skip))),
            Rule::Delta(_) => (None, None),
        };
        let convolved = |position: usize, side: usize, head: usize, size: usize| -> Vec<f32> {
            let Convolved { input, start, .. } = net.lines[side];
            let input =
                |tap: usize, at: usize| (position + tap).checked_sub(3).map_or(0.0, |it| values[input.0][it][at]);
            let sum = |at: usize| (0..4).map(|tap| input(tap, at) * taps[side][4 * at + tap]).sum::<f32>();
            let biased = |at: usize| sum(at) + conv_bias.as_ref().map_or(0.0, |bias| bias[at]);
            (start + head * size..start + (head + 1) * size).map(biased).map(|x| x * sigmoid(x)).collect()
        };
        let unit = |x: Vec<f32>| x.iter().map(|value| value / (dot(&x, &x) + 1e-6).sqrt()).collect::<Vec<_>>();
        let softplus = |x: f32| x.exp().ln_1p();
        // For each head and each dimension of a value, a key's worth.
        let mut states = vec![vec![vec![0.0; key_size]; value_size]; value_heads];
        let mut step = |position: usize, head: usize| -> Vec<f32> {
            let key_head = if order == HeadOrder::Tiled { head % keys } else { head * keys / value_heads };
            let [query, key] = [0, 1].map(|side| convolved(position, side, key_head, key_size));
            let biased = |at: usize| values[net.decay.0][position][at] + bias[at];
            let log_decay = |row: usize| match net.decay_kind() {
                Decay::PerHead => rate[head] * softplus(biased(head)),
                Decay::PerChannel { bound: None } => rate[head] * softplus(biased(head * key_size + row)),
                Decay::PerChannel { bound: Some(bound) } => {
                    bound * sigmoid(-rate[head] * biased(head * key_size + row))
                }
            };
            let decays: Vec<f32> = (0..key_size).map(|row| log_decay(row).exp()).collect();
            for column in &mut states[head] {
                column.iter_mut().zip(&decays).for_each(|(x, decay)| *x *= decay);
            }
            let columns = states[head].iter_mut().zip(convolved(position, 2, head, value_size));
            let learn = |column: &mut [f32], key: &[f32], change: f32| {
                column.iter_mut().zip(key).for_each(|(x, key)| *x += key * change);
            };
            let mut out = Vec::new();
            let Rule::Delta(rule) = net.rule else {
                for (column, value) in columns {
                    learn(column, &key, value * softplus(biased(head)));
                    out.push(dot(column, &query) + value * skip.as_ref().unwrap()[head]);
                }
                return out;
            };
            let [query, key] = [query, key].map(unit);
            for (column, value) in columns {
                let change = (value - dot(column, &key)) * sigmoid(values[rule.step.0][position][head]);
                learn(column, &key, change);
                out.push(dot(column, &query) / (key_size as f32).sqrt());
            }
            let gates = &values[rule.gate.0][position][head * value_size..];
            self.norm(&out, rule.norm)
                .into_iter()
                .zip(gates)
                .map(|(x, &gate)| gated(rule.activation, gate, x))
                .collect()
        };
        let row = |position| (0..value_heads).flat_map(|head| step(position, head)).collect();
        (0..values[net.decay.0].len()).map(row).collect()
    }
}
