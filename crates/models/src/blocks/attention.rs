//! Causal attention with grouped queries and RoPE.

use outcore_ops::{Activation, Graph, Heads, Norm, Pairing, Value, layout};

use super::{Linear, RmsNorm, matmul_all};
use crate::source::{ANY, Source};
use crate::{Error, rope};

/// How a layer tells positions apart.
#[derive(Clone, Copy)]
pub(crate) enum Positions {
    Rope,
    /// See [`rope::with_temperature`].
    RopeWithTemperature,
    /// Only by what the causal mask hides.
    None,
}

impl Positions {
    /// RoPE in the layers that the file lists, or without a list, if this layer `is_usual`.
    pub fn of(layer: &Source<'_>, is_usual: bool) -> Result<Self, Error> {
        Ok(if layer.is_listed("attention.rope_pattern")?.unwrap_or(is_usual) { Self::Rope } else { Self::None })
    }
}

/// How a family's attention differs from Llama's. Biases and sinks are used wherever a file has them.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub pairing: Pairing,
    pub positions: Positions,
    /// Multiplies the scores. Default: one over the root of the head size.
    pub scale: Option<f32>,
    /// Whether query and key heads have norms, and whether value heads have one without weights.
    pub head_norms: bool,
    pub value_norm: bool,
    /// Whether all query heads together have one norm, and all key heads another.
    pub row_norms: bool,
    pub window: Option<usize>,
    /// Whether layers with a sliding window have their own head size and RoPE.
    pub has_local: bool,
    /// Whether each query head is followed by a gate for its result.
    pub gated: bool,
    /// The activation of a gate that has a matrix of its own, with a row for each head or for each of their values.
    pub own_gate: Option<Activation>,
    /// The result of the layer whose keys and values this one reads.
    pub earlier: Option<Value>,
    /// Whether it is a drafter's layer that reads its target's keys and values. It needs [`Attention::apply_with`].
    pub reads_target: bool,
}

impl Form {
    pub const fn new(pairing: Pairing) -> Self {
        Self {
            pairing,
            positions: Positions::Rope,
            scale: None,
            head_norms: false,
            value_norm: false,
            row_norms: false,
            window: None,
            has_local: false,
            gated: false,
            own_gate: None,
            earlier: None,
            reads_target: false,
        }
    }

    fn has_own_kv(&self) -> bool {
        self.earlier.is_none() && !self.reads_target
    }
}

const PATTERN: &str = "attention.sliding_window_pattern";

/// The model's window, if this layer has one. All do but the last of each `period`, unless the file says otherwise.
pub(crate) fn window(layer: &Source<'_>, period: usize) -> Result<Option<usize>, Error> {
    window_if(layer, || layer.is_among(PATTERN, PATTERN, period))
}

/// As [`window`], where it is the first of each `period` that has none.
pub(crate) fn window_after_first(layer: &Source<'_>, period: usize) -> Result<Option<usize>, Error> {
    window_if(layer, || match layer.is_listed(PATTERN)? {
        Some(is_listed) => Ok(is_listed),
        None => {
            let period = layer.optional_count(PATTERN, ANY)?.unwrap_or(period);
            Ok(layer.layer.is_some_and(|index| !index.is_multiple_of(period)))
        }
    })
}

fn window_if(layer: &Source<'_>, slides: impl FnOnce() -> Result<bool, Error>) -> Result<Option<usize>, Error> {
    match layer.whole().optional_count("attention.sliding_window", 0..=*ANY.end())? {
        Some(window @ 1..Heads::LEAST_WINDOW) => Err(Error::Unsupported(format!("a sliding window of only {window}"))),
        Some(window @ 1..) => Ok(slides()?.then_some(window)),
        _ => Ok(None),
    }
}

pub(crate) struct Attention {
    /// Before the output matrix: what [`Form::earlier`] takes.
    pub attended: Value,
    pub output: Value,
}

impl Attention {
    /// `x` has been normalized.
    pub fn apply(graph: &mut Graph, layer: &Source<'_>, form: Form, x: Value) -> Result<Self, Error> {
        Self::apply_with(graph, layer, form, x, |graph, [query, keys, values], heads| {
            Ok(graph.attend(query, [keys, values], heads))
        })
    }

    /// The layer's output for only the tokens whose logits are wanted. The others leave just their keys and values.
    pub fn for_outputs(graph: &mut Graph, layer: &Source<'_>, form: Form, x: Value) -> Result<Value, Error> {
        let attend = |graph: &mut Graph, [query, keys, values]: [Value; 3], heads| {
            let attended = graph.attend(query, [keys, values], heads);
            Ok(graph.select_rows(attended))
        };
        Ok(Self::apply_with(graph, layer, form, x, attend)?.output)
    }

    /// `attend` is given the projected queries, keys and values. In a layer that has only queries, those stand for all.
    pub fn apply_with(
        graph: &mut Graph,
        layer: &Source<'_>,
        form: Form,
        x: Value,
        attend: impl FnOnce(&mut Graph, [Value; 3], Heads) -> Result<Value, Error>,
    ) -> Result<Self, Error> {
        let width = graph.shape(x).width;
        let heads = heads(graph, layer, form)?;
        let Heads { queries, kv, size, .. } = heads;
        let rows = [queries * (1 + usize::from(form.gated)), kv].map(|count| count * size);
        let mut inputs = if !form.has_own_kv() && !layer.has("attn_qkv") {
            ["attn_k", "attn_v"].into_iter().for_each(|name| layer.ignore(name));
            vec![Linear::load(layer, "attn_q", width, rows[0])?]
        } else if form.value_norm && layer.has("attn_k") && !layer.has("attn_v") {
            // The keys, before their norm, are the values too.
            vec![Linear::load(layer, "attn_q", width, rows[0])?, Linear::load(layer, "attn_k", width, rows[1])?]
        } else {
            Linear::split(
                layer,
                "attn_qkv",
                [("attn_q", rows[0]), ("attn_k", rows[1]), ("attn_v", rows[1])],
                [width, 1],
            )?
            .into()
        };
        let own = if form.has_own_kv() { inputs.len() } else { 1 };
        inputs.truncate(own);
        if form.gated {
            let Linear { matrix, bias: None } = inputs.remove(0) else {
                return Err(Error::Unsupported("a bias on gated queries".into()));
            };
            let [query, gate] =
                [0..size, size..2 * size].map(|part| Linear { matrix: matrix.rows_of(2 * size, part), bias: None });
            inputs.insert(0, query);
            inputs.push(gate);
        } else if form.own_gate.is_some() {
            let gates = if layer.tensor("attn_gate")?.rows == queries { queries } else { queries * size };
            inputs.push(Linear::load(layer, "attn_gate", width, gates)?);
        }

        let mut inputs = matmul_all(graph, inputs, x, None);
        if form.row_norms {
            for (input, name) in inputs.iter_mut().zip(["attn_q_norm", "attn_k_norm"]) {
                *input = row_norm(graph, layer, name, *input)?;
            }
        }
        let attended = match form.earlier.map(|earlier| (earlier, graph.layer(earlier).heads)) {
            Some((earlier, theirs)) if (theirs.kv, theirs.size) == (kv, size) => {
                graph.attend_again(inputs[0], earlier, heads)
            }
            Some(_) => return Err(Error::Inconsistent("layers that share their KV differ in their heads".into())),
            None => attend(graph, [0, own.min(2) - 1, own - 1].map(|index| inputs[index]), heads)?,
        };
        let activation = form.own_gate.unwrap_or(Activation::Sigmoid);
        let gated = inputs.get(own).map_or(attended, |&gate| graph.glu(gate, attended, activation));
        let output = Linear::load(layer, "attn_output", queries * size, layer.width()?)?.apply(graph, gated);
        Ok(Self { attended, output })
    }
}

fn row_norm(graph: &mut Graph, layer: &Source<'_>, name: &str, row: Value) -> Result<Value, Error> {
    let width = graph.shape(row).width;
    if !width.is_multiple_of(layout::BLOCK) || width > Norm::MAX_WIDTH {
        let rule = format!("not a multiple of {} up to {}", layout::BLOCK, Norm::MAX_WIDTH);
        return Err(Error::Unsupported(format!("a norm, {name}, over {width} values ({rule})")));
    }
    Ok(RmsNorm::load(layer, name, width)?.apply(graph, row))
}

fn heads(graph: &mut Graph, layer: &Source<'_>, form: Form) -> Result<Heads, Error> {
    let queries = layer.count("attention.head_count", ANY)?;
    let kv = layer.optional_count("attention.head_count_kv", ANY)?.unwrap_or(queries);
    if !queries.is_multiple_of(kv) {
        return Err(Error::Inconsistent(format!("{queries} query heads cannot share {kv} key heads evenly")));
    }
    let local = form.has_local && form.window.is_some();
    let length = |side: &str| {
        let own = if local { layer.optional_count(&format!("attention.{side}_length_swa"), ANY)? } else { None };
        Ok::<_, Error>(own.or(layer.optional_count(&format!("attention.{side}_length"), ANY)?))
    };
    let size = length("key")?.unwrap_or(layer.width()? / queries);
    if let Some(value_size) = length("value")?.filter(|&value_size| value_size != size) {
        return Err(Error::Unsupported(format!("keys of {size} values a head, and values of {value_size}")));
    }
    if !size.is_multiple_of(16) || !(1..=Heads::MAX_SIZE).contains(&size) {
        return Err(Error::Unsupported(format!("heads of {size} (not a multiple of 16 up to {})", Heads::MAX_SIZE)));
    }

    if !form.has_own_kv() {
        layer.ignore("attn_k_norm");
    }
    let norm = |wanted: bool, name| wanted.then(|| RmsNorm::load(layer, name, size)).transpose();
    let norms = [
        norm(form.head_norms, "attn_q_norm")?,
        norm(form.head_norms && form.has_own_kv(), "attn_k_norm")?,
        form.value_norm.then(|| RmsNorm::unweighted(layer, size)).transpose()?,
    ];
    let sinks = layer.has("attn_sinks").then(|| layer.vector("attn_sinks", queries)).transpose()?;
    let rope = match form.positions {
        Positions::Rope => rope::load(layer, form.pairing, size, local)?,
        Positions::RopeWithTemperature => rope::with_temperature(layer, form.pairing, size)?,
        Positions::None => rope::still(form.pairing),
    };
    Ok(Heads {
        queries,
        kv,
        size,
        latent: None,
        norms: norms.map(|norm| norm.map(|norm| norm.register(graph))),
        rope: graph.rope(rope),
        scale: form.scale.unwrap_or(1.0 / (size as f32).sqrt()),
        window: form.window,
        sinks: sinks.map(|sinks| graph.vector(sinks)),
    })
}
