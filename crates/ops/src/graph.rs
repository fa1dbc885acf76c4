//! A model as a list of operations over named weights. [`crate::scalar`] defines what each computes.

use std::ops::Range;

use outcore_formats::{BlockType, Tensor};

use crate::packing::Packing;
use crate::{
    Activation, Attention, Embedding, Heads, KvType, MaskedLayers, Norm, NormForm, Op, Rope, RoutingInputs,
    RoutingRule, State, layout,
};

/// An f32 matrix that one operation writes during a step: an index into [`Graph::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// An index into [`Graph::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId(pub usize);

/// An index into [`Graph::vectors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorId(pub usize);

/// An index into [`Graph::ropes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeId(pub usize);

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    Tokens,
    /// Each of this many experts that a token is routed to: row `token * count + rank`.
    Slots(usize),
    /// The tokens whose logits are wanted.
    Outputs,
}

impl Rows {
    pub fn count(self, tokens: usize, outputs: usize) -> usize {
        match self {
            Self::Tokens => tokens,
            Self::Slots(used) => tokens * used,
            Self::Outputs => outputs,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: Rows,
    pub width: usize,
}

/// A weight matrix, or a stack of experts' matrices, stored as [`layout`] says.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The matrix's tensor in the model's file.
    pub name: String,
    /// Cuts that leave only some of that tensor's rows, in turn: each is a period, and the part of it that stays.
    pub parts: Vec<(usize, Range<usize>)>,
    pub kind: BlockType,
    /// Inputs: a multiple of [`layout::BLOCK`].
    pub columns: usize,
    pub rows: usize,
    pub stack: usize,
    /// A *grouped* matrix has more than 1. Its input has this many parts of `columns` values, and each part goes through
    /// its own share of `rows`, which is whole strips. Such a matrix is no stack.
    pub groups: usize,
    /// Set if its strips are as [`crate::packing`] says.
    pub packing: Option<Packing>,
}

impl Matrix {
    /// A matrix that no model's file has.
    pub fn unnamed(kind: BlockType, columns: usize, rows: usize) -> Self {
        Self { name: String::new(), parts: Vec::new(), kind, columns, rows, stack: 1, groups: 1, packing: None }
    }

    /// The grouped matrix that has all rows of this one's stack.
    pub fn grouped(self, groups: usize) -> Self {
        Self { rows: self.rows * self.stack, stack: 1, groups, ..self }
    }

    /// Whether a part of its input ends within one of the [`layout::GROUP`]s in which a GPU encodes a row.
    pub fn has_short_parts(&self) -> bool {
        self.groups > 1 && !self.columns.is_multiple_of(layout::GROUP)
    }

    /// Keeps the rows whose index, modulo `period`, is in `part`.
    pub fn rows_of(&self, period: usize, part: Range<usize>) -> Self {
        let rows = self.rows / period * part.len();
        Self { parts: [&self.parts[..], &[(period, part)]].concat(), rows, ..self.clone() }
    }

    /// Strips in one matrix of the stack. The last is padded with rows of zeros.
    pub fn strips(&self) -> usize {
        self.rows.div_ceil(layout::STRIP)
    }

    /// The bytes of one matrix of the stack.
    pub fn bytes(&self) -> usize {
        self.strips() * self.strip_bytes()
    }

    pub fn stack_bytes(&self) -> usize {
        self.stack * self.bytes()
    }

    pub fn strip_bytes(&self) -> usize {
        self.packing.map_or(layout::strip_bytes(self.kind, self.columns), |packing| packing.strip_bytes(self.columns))
    }
}

impl From<&Tensor> for Matrix {
    fn from(tensor: &Tensor) -> Self {
        let Tensor { name, kind, columns, rows, stack, .. } = tensor.clone();
        Self { name, parts: Vec::new(), kind, columns, rows, stack, groups: 1, packing: None }
    }
}

/// A small weight, stored as f32 whatever its type in the file, with one row after another.
#[derive(Clone, Debug)]
pub struct Vector {
    /// The vector's tensor. Without one, the vector is all ones.
    pub name: Option<String>,
    /// The first of that tensor's values that it has.
    pub start: usize,
    pub length: usize,
}

impl Vector {
    pub fn ones(length: usize) -> Self {
        Self { name: None, start: 0, length }
    }
}

/// A whole model. Its last value is the logits, or a drafter's [`crate::Shortlist`] of them.
///
/// The building methods assert that shapes agree, so a model checks its file's shapes first.
#[derive(Clone, Debug)]
pub struct Graph {
    pub embedding: Embedding,
    /// Further tables, whose columns follow the first's in the input.
    pub side_embeddings: Vec<Embedding>,
    pub ropes: Vec<Rope>,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub ops: Vec<Op>,
    pub values: Vec<Shape>,
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    /// The bytes of any page. This and `state` are set by [`Self::with_kv_types`].
    pub page_bytes: usize,
    pub state: State,
    pub masked_layers: MaskedLayers,
    /// The values that a step gives the host beside the logits, side by side in one row. Either all have a row for each
    /// token, or all have one for each output. See [`Self::exporting`].
    pub exports: Vec<Value>,
    /// The embeddings of the tokens that a GPU draws. See [`Self::allow_rounds`].
    pub embedding_table: Option<MatrixId>,
}

impl Graph {
    /// Where every graph starts: the embeddings, and then the columns of [`Self::adapted`].
    pub const INPUT: Value = Value(0);
    /// The most inputs that a matrix may have.
    pub const MAX_COLUMNS: usize = 65536;
    /// The most experts that a layer may have, and the most that a token may use.
    pub const MAX_EXPERTS: usize = 1024;
    pub const MAX_USED: usize = 32;

    pub fn new(embedding: Embedding, layer_embedding: Option<Embedding>, context: usize) -> Self {
        let width = embedding.width + layer_embedding.as_ref().map_or(0, |table| table.width);
        let ops = vec![Op::Input];
        let values = vec![Shape { rows: Rows::Tokens, width }];
        Self {
            embedding,
            side_embeddings: Vec::from_iter(layer_embedding),
            ropes: Vec::new(),
            context,
            ops,
            values,
            matrices: Vec::new(),
            vectors: Vec::new(),
            page_bytes: 0,
            state: State::default(),
            masked_layers: MaskedLayers::default(),
            exports: Vec::new(),
            embedding_table: None,
        }
    }

    pub fn embeddings(&self) -> impl Iterator<Item = &Embedding> {
        [&self.embedding].into_iter().chain(&self.side_embeddings)
    }

    /// Widens the input by a table's columns, and returns them.
    pub fn look_up(&mut self, table: Embedding) -> Value {
        let start = self.input_width();
        self.values[Self::INPUT.0].width += table.width;
        self.side_embeddings.push(table);
        self.slice(Self::INPUT, start..self.input_width())
    }

    pub fn input_width(&self) -> usize {
        self.shape(Self::INPUT).width
    }

    /// Where a rope's floats are among those that [`Self::rotations`] writes.
    pub fn rotation_span(&self, RopeId(rope): RopeId) -> Range<usize> {
        let start = self.ropes[..rope].iter().map(Rope::floats).sum();
        start..start + self.ropes[rope].width()
    }

    /// As [`Self::rotation_span`], for queries.
    pub fn query_rotation_span(&self, rope: RopeId) -> Range<usize> {
        let start = self.rotation_span(rope).start;
        let rope = &self.ropes[rope.0];
        start + rope.floats() - rope.width()..start + rope.floats()
    }

    pub fn rotation_width(&self) -> usize {
        self.ropes.iter().map(Rope::floats).sum()
    }

    pub fn rotations(&self, position: usize, out: &mut [f32]) {
        for (index, rope) in self.ropes.iter().enumerate() {
            rope.rotations(position, &mut out[self.rotation_span(RopeId(index)).start..][..rope.floats()]);
        }
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.values[value.0]
    }

    pub fn logits(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    /// The last layer's result, for every token, and the norm that it goes through on its way to the logits.
    pub fn hidden(&self) -> Option<(Value, Norm)> {
        self.ops.iter().rev().find_map(|op| match *op {
            Op::Norm { input, norm, .. } => match self.ops[input.0] {
                Op::SelectRows { input } => Some((input, norm)),
                _ => None,
            },
            _ => None,
        })
    }

    /// The same graph, whose steps give these values too. No result changes by that.
    pub fn exporting(self, exports: Vec<Value>) -> Self {
        for &value in &exports {
            let Shape { rows, width } = self.shape(value);
            assert!(rows == self.shape(exports[0]).rows && !matches!(rows, Rows::Slots(_)));
            assert!(width.is_multiple_of(4) && value != self.logits());
        }
        Self { exports, ..self }
    }

    /// Each exported value, with its first column in the exported row.
    pub fn export_columns(&self) -> impl Iterator<Item = (Value, usize)> {
        let column = |end: &mut usize, &value| Some((value, std::mem::replace(end, *end + self.shape(value).width)));
        self.exports.iter().scan(0, column)
    }

    pub fn exported_width(&self) -> usize {
        self.exports.iter().map(|&value| self.shape(value).width).sum()
    }

    /// The floats that a step gives before the logits.
    pub fn exported_floats(&self, tokens: usize, outputs: usize) -> usize {
        self.exports.first().map_or(0, |&value| self.shape(value).rows.count(tokens, outputs) * self.exported_width())
    }

    pub fn matrix(&mut self, matrix: Matrix) -> MatrixId {
        assert!(matrix.columns.is_multiple_of(layout::BLOCK) && matrix.columns <= Self::MAX_COLUMNS);
        assert!(matrix.groups == 1 || matrix.stack == 1 && matrix.rows.is_multiple_of(matrix.groups * layout::STRIP));
        self.matrices.push(matrix);
        MatrixId(self.matrices.len() - 1)
    }

    pub fn vector(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }

    /// Adds a RoPE. Equal ones share an id.
    pub fn rope(&mut self, rope: Rope) -> RopeId {
        assert!(rope.width().is_multiple_of(16));
        RopeId(self.ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
            self.ropes.push(rope);
            self.ropes.len() - 1
        }))
    }

    pub fn slice(&mut self, input: Value, columns: Range<usize>) -> Value {
        let shape = self.shape(input);
        assert!(columns.start.is_multiple_of(4) && columns.end.is_multiple_of(4) && columns.end <= shape.width);
        self.push(Op::Slice { input, start: columns.start }, shape.rows, columns.len())
    }

    pub fn norm(&mut self, input: Value, norm: Norm) -> Value {
        self.norm_as(input, norm, NormForm::WHOLE_ROW)
    }

    pub fn norm_as(&mut self, input: Value, norm: Norm, form: NormForm) -> Value {
        let Shape { rows, width } = self.shape(input);
        let group_width = width / form.groups;
        assert!([width, group_width].contains(&self.vectors[norm.weight.0].length) && group_width <= Norm::MAX_WIDTH);
        assert!(form == NormForm::WHOLE_ROW || width.is_multiple_of(form.groups * layout::BLOCK));
        self.push(Op::Norm { input, norm, form }, rows, width)
    }

    pub fn rotate(&mut self, input: Value, rope: RopeId, size: usize, start: usize) -> Value {
        let Shape { rows, width } = self.shape(input);
        assert!(rows == Rows::Tokens && width.is_multiple_of(size) && start + self.ropes[rope.0].width() <= size);
        assert!(size.is_multiple_of(4) && start.is_multiple_of(4));
        self.push(Op::Rotate { input, rope, size, start }, rows, width)
    }

    pub fn matmul(&mut self, input: Value, matrix: MatrixId, routing: Option<Value>) -> Value {
        let Matrix { columns, rows, groups, .. } = self.matrices[matrix.0];
        assert_eq!(self.shape(input).width, groups * columns);
        // Short parts are encoded one by one, so they need a copy that no other matrix reads.
        let input =
            if self.matrices[matrix.0].has_short_parts() { self.slice(input, 0..groups * columns) } else { input };
        self.push(Op::MatMul { input, matrix, routing }, self.shape(routing.unwrap_or(input)).rows, rows)
    }

    /// The parts in which a GPU encodes each row of a value: 1, but for the copy that [`Self::matmul`] makes.
    pub fn encoded_parts(&self, value: Value) -> usize {
        match self.ops.get(value.0 + 1) {
            Some(Op::MatMul { matrix, .. }) if self.matrices[matrix.0].has_short_parts() => {
                self.matrices[matrix.0].groups
            }
            _ => 1,
        }
    }

    pub fn bias(&mut self, input: Value, bias: VectorId, routing: Option<Value>) -> Value {
        let Shape { rows, width } = self.shape(input);
        let experts = routing.map_or(1, |routing| self.experts(routing));
        assert!(width.is_multiple_of(4) && self.vectors[bias.0].length == experts * width);
        self.push(Op::Bias { input, bias, routing }, rows, width)
    }

    pub fn attend(&mut self, query: Value, [key, value]: [Value; 2], heads: Heads) -> Value {
        assert_eq!([key, value].map(|input| self.shape(input).width), [heads.kv * heads.size; 2]);
        self.attention(query, None, Some([key, value]), Value(self.ops.len()), heads)
    }

    /// Attends over the KV of the layer whose result is `earlier`.
    pub fn attend_again(&mut self, query: Value, earlier: Value, heads: Heads) -> Value {
        let Attention { owner, heads: own, .. } = *self.layer(earlier);
        assert_eq!((heads.kv, heads.size, heads.window), (own.kv, own.size, own.window));
        self.attention(query, None, None, owner, heads)
    }

    /// Attends over the KV of another graph's layer, and appends nothing. In place of [`Self::with_kv_types`], the graph
    /// then needs [`Self::with_pages_of`].
    pub fn attend_over(&mut self, query: Value, theirs: &Attention, heads: Heads) -> Value {
        assert!((heads.kv, heads.size) == (theirs.heads.kv, theirs.heads.size) && heads.window <= theirs.heads.window);
        assert_eq!(heads.window.is_some(), theirs.ring.is_some());
        let result = self.attention(query, None, None, Value(self.ops.len()), heads);
        let Attention { ring, offset, types, .. } = *theirs;
        self.ops[result.0] = Op::Attend(Attention { ring, offset, types, ..*self.layer(result) });
        result
    }

    /// Takes the layout of pages from the graph whose KV it attends over.
    pub fn with_pages_of(self, other: &Self) -> Self {
        Self { page_bytes: other.page_bytes, state: other.state, ..self }
    }

    /// Latent attention, with heads from [`Heads::over_latent`]. Queries and keys come as what meets or is the latent,
    /// and then the rotary part.
    pub fn attend_latent(&mut self, [query, rotary_query]: [Value; 2], key: [Value; 2], heads: Heads) -> Value {
        let latent = heads.value_size();
        let rotary = self.ropes[heads.rope.0].width();
        assert!(heads.size == latent + rotary && (1..=latent.min(Heads::MAX_ROTARY)).contains(&rotary));
        let widths = [rotary_query, key[0], key[1]].map(|input| self.shape(input).width);
        assert_eq!(widths, [heads.queries * rotary, latent, rotary]);
        self.attention(query, Some(rotary_query), Some(key), Value(self.ops.len()), heads)
    }

    fn attention(
        &mut self,
        query: Value,
        rotary_query: Option<Value>,
        appended: Option<[Value; 2]>,
        owner: Value,
        heads: Heads,
    ) -> Value {
        let Heads { queries, kv, latent, rope, window, .. } = heads;
        let size = heads.value_size();
        assert!(latent.is_some() == rotary_query.is_some());
        assert!(self.attentions().next().is_none_or(|first| first.heads.latent.is_some() == latent.is_some()));
        assert!(size.is_multiple_of(16) && (self.ropes[rope.0].width()..=Heads::MAX_SIZE).contains(&size));
        assert!(queries.is_multiple_of(kv) && self.shape(query).width == queries * size);
        assert!(window.is_none_or(|window| window >= Heads::LEAST_WINDOW));
        let layer =
            Attention { query, rotary_query, appended, owner, heads, ring: None, offset: 0, types: [KvType::F16; 2] };
        self.push(Op::Attend(layer), Rows::Tokens, queries * size)
    }

    /// The attention whose result this is.
    pub fn layer(&self, result: Value) -> &Attention {
        let Op::Attend(layer) = &self.ops[result.0] else { panic!("{result:?} is no result of attention") };
        layer
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attend(layer) = op { Some(layer) } else { None })
    }

    /// The layers of attention that see every earlier position.
    pub fn full_attentions(&self) -> impl Iterator<Item = &Attention> {
        self.attentions().filter(|layer| layer.heads.window.is_none())
    }

    /// Whether no later layer reads the KV of the attention with this result.
    pub fn is_last_reader(&self, result: Value) -> bool {
        let owner = self.layer(result).owner;
        !self.ops[result.0 + 1..].iter().any(|op| matches!(op, Op::Attend(later) if later.owner == owner))
    }

    /// Whether only outputs take this result of attention. A step without any then only appends to that layer's KV.
    pub fn attends_only_for_outputs(&self, result: Value) -> bool {
        let takes_tokens = |op: &Op| !matches!(op, Op::SelectRows { .. }) && op.inputs().contains(&result);
        !self.exports.contains(&result) && !self.ops[result.0..].iter().any(takes_tokens)
    }

    pub fn glu(&mut self, gate: Value, up: Value, activation: Activation) -> Value {
        let shape = self.shape(up);
        let Shape { rows, width: gates } = self.shape(gate);
        assert!(rows == shape.rows && ([1, shape.width].contains(&gates) || shape.width.is_multiple_of(4 * gates)));
        self.push(Op::Glu { gate, up, activation }, shape.rows, shape.width)
    }

    pub fn route(
        &mut self,
        logits: Value,
        used: usize,
        rule: RoutingRule,
        inputs: RoutingInputs<VectorId, Value>,
    ) -> Value {
        let experts = self.shape(logits).width;
        assert!((1..=experts.min(Self::MAX_USED)).contains(&used) && experts <= Self::MAX_EXPERTS);
        assert!(rule.groups.is_none_or(|groups| groups.fit(experts, used)));
        assert!(inputs.given.is_none_or(|given| self.shape(given).width >= used));
        self.push(Op::Route { logits, used, rule, inputs }, Rows::Slots(used), 2)
    }

    /// How many experts a routing chooses from.
    fn experts(&self, routing: Value) -> usize {
        self.shape(self.ops[routing.0].inputs()[0]).width
    }

    pub fn moe_combine(&mut self, input: Value, routing: Value, scales: Option<VectorId>) -> Value {
        assert_eq!(self.shape(input).rows, self.shape(routing).rows);
        self.push(Op::MoeCombine { input, routing, scales }, Rows::Tokens, self.shape(input).width)
    }

    pub fn add(&mut self, base: Value, delta: Value) -> Value {
        self.add_scaled(base, delta, 1.0, 1.0)
    }

    pub fn add_scaled(&mut self, base: Value, delta: Value, scale: f32, gain: f32) -> Value {
        let shape = self.shape(base);
        assert!(shape == self.shape(delta) && shape.width.is_multiple_of(4));
        self.push(Op::Add { base, delta, scale, gain }, shape.rows, shape.width)
    }

    pub fn cap(&mut self, input: Value, limit: f32) -> Value {
        let shape = self.shape(input);
        assert!(shape.width.is_multiple_of(4));
        self.push(Op::Cap { input, limit }, shape.rows, shape.width)
    }

    pub fn select_rows(&mut self, input: Value) -> Value {
        self.push(Op::SelectRows { input }, Rows::Outputs, self.shape(input).width)
    }

    pub fn place_rows(&mut self, base: Value, rows: Value) -> Value {
        let width = self.shape(base).width;
        let shapes = [Rows::Tokens, Rows::Outputs].map(|rows| Shape { rows, width });
        assert!([self.shape(base), self.shape(rows)] == shapes && width.is_multiple_of(4));
        self.push(Op::PlaceRows { base, rows }, Rows::Tokens, width)
    }

    pub fn convolve_outputs(&mut self, input: Value, own_weights: Value, weights: VectorId) -> Value {
        let [shape, own] = [input, own_weights].map(|value| self.shape(value));
        let length = self.vectors[weights.0].length;
        assert!([shape.rows, own.rows] == [Rows::Outputs; 2] && length.is_multiple_of(shape.width));
        assert!(own.width.is_multiple_of(length / shape.width) && length.is_multiple_of(4 * own.width));
        self.push(Op::ConvolveOutputs { input, own_weights, weights }, Rows::Outputs, shape.width)
    }

    pub fn concat(&mut self, left: Value, right: Value) -> Value {
        let shapes = [left, right].map(|input| self.shape(input));
        assert!(shapes.iter().all(|shape| shape.rows == shapes[0].rows && shape.width.is_multiple_of(4)));
        self.push(Op::Concat { left, right }, shapes[0].rows, shapes[0].width + shapes[1].width)
    }

    /// Appends the operation that writes `value` in `source`, with its matrix. `copy_of` says what that graph's earlier
    /// values are here. Both graphs have the same vectors and RoPEs.
    pub(crate) fn copy_op(&mut self, source: &Self, value: Value, copy_of: impl Fn(Value) -> Value) -> Value {
        let mut op = source.ops[value.0];
        op.inputs_mut().into_iter().for_each(|input| *input = copy_of(*input));
        match &mut op {
            Op::MatMul { matrix, .. } => *matrix = self.matrix(source.matrices[matrix.0].clone()),
            Op::Attend(layer) if layer.owner == value => layer.owner = Value(self.ops.len()),
            Op::Attend(layer) => layer.owner = copy_of(layer.owner),
            _ => {}
        }
        let Shape { rows, width } = source.shape(value);
        self.push(op, rows, width)
    }

    pub(crate) fn push(&mut self, op: Op, rows: Rows, width: usize) -> Value {
        self.ops.push(op);
        self.values.push(Shape { rows, width });
        self.logits()
    }
}
