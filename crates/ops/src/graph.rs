//! A model as a list of operations over named weights. [`crate::scalar`] defines what each computes.

use std::ops::{Index, IndexMut};

use outcore_formats::{BlockType, Tensor};

use crate::layout;
use crate::packing::Packing;
use crate::page::{HeadFormat, KvType};

/// An f32 matrix that one operation writes during a step: an index into [`Graph::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// An index into [`Graph::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId(pub usize);

/// An index into [`Graph::vectors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorId(pub usize);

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
    /// Its tensor in the model's file.
    pub name: String,
    pub kind: BlockType,
    /// Inputs: a multiple of [`layout::BLOCK`].
    pub columns: usize,
    pub rows: usize,
    pub stack: usize,
    /// Set if its strips are as [`crate::packing`] says.
    pub packing: Option<Packing>,
}

impl Matrix {
    /// Strips in one matrix of the stack. The last is padded with rows of zeros.
    pub fn strips(&self) -> usize {
        self.rows.div_ceil(layout::STRIP)
    }

    /// The bytes of one matrix of the stack.
    pub fn bytes(&self) -> usize {
        self.strips() * self.strip_bytes()
    }

    pub fn strip_bytes(&self) -> usize {
        self.packing.map_or(layout::strip_bytes(self.kind, self.columns), |packing| packing.strip_bytes(self.columns))
    }
}

impl From<&Tensor> for Matrix {
    fn from(tensor: &Tensor) -> Self {
        let Tensor { name, kind, columns, rows, stack, .. } = tensor.clone();
        Self { name, kind, columns, rows, stack, packing: None }
    }
}

/// A one-dimensional weight, stored as f32 whatever its type in the file.
#[derive(Clone, Debug)]
pub struct Vector {
    pub name: String,
    pub length: usize,
}

/// The table that turns tokens into the graph's input. The host reads it, a row a token, so it takes no tier's room.
#[derive(Clone, Debug)]
pub struct Embedding {
    pub name: String,
    pub width: usize,
    pub vocabulary: usize,
    /// Multiplies each row.
    pub scale: f32,
}

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + size / 2`.
    Halves,
}

/// Rotary positions, over the whole of each head.
#[derive(Clone, Debug)]
pub struct Rope {
    pub pairing: Pairing,
    /// Radians a position, for each pair of a head.
    pub frequencies: Vec<f32>,
    /// Multiplies each cosine and sine.
    pub magnitude: f32,
}

impl Rope {
    /// Writes the cosine and then the sine of each pair at `position`.
    pub fn rotations(&self, position: usize, out: &mut [f32]) {
        for (pair, frequency) in out.chunks_exact_mut(2).zip(&self.frequencies) {
            let (sin, cos) = libm::sincosf(position as f32 * frequency);
            pair.copy_from_slice(&[cos * self.magnitude, sin * self.magnitude]);
        }
    }

    /// The floats that [`Self::rotations`] writes.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}

/// A root-mean-square norm, times `weight` and `gain`, over at most [`Norm::MAX_WIDTH`] values.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weight: VectorId,
    pub epsilon: f32,
    pub gain: f32,
}

impl Norm {
    pub const MAX_WIDTH: usize = 16384;
}

/// Layers that keep history in the same way. A sequence has one page table for each class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageClass {
    /// Attention over every earlier position.
    Full,
}

impl PageClass {
    pub const ALL: [Self; 1] = [Self::Full];
}

/// One `T` for each [`PageClass`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByClass<T>(pub [T; PageClass::ALL.len()]);

impl<T> Index<PageClass> for ByClass<T> {
    type Output = T;

    fn index(&self, class: PageClass) -> &T {
        &self.0[class as usize]
    }
}

impl<T> IndexMut<PageClass> for ByClass<T> {
    fn index_mut(&mut self, class: PageClass) -> &mut T {
        &mut self.0[class as usize]
    }
}

/// How one attention layer is split into heads, and what is done to them before they meet.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// A multiple of `kv`: query head `h` reads KV head `h / (queries / kv)`.
    pub queries: usize,
    pub kv: usize,
    /// A multiple of 16, and at most [`Heads::MAX_SIZE`].
    pub size: usize,
    /// Applied to each head before it is rotated.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    /// Multiplies each score.
    pub scale: f32,
}

impl Heads {
    pub const MAX_SIZE: usize = 256;
}

/// Rotates queries and keys, appends keys and values to the history, and attends over it causally.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub query: Value,
    pub key: Value,
    pub value: Value,
    pub heads: Heads,
    pub class: PageClass,
    /// Where this layer's part of a page starts, in bytes.
    pub offset: usize,
    /// Of its keys and of its values.
    pub types: [KvType; 2],
}

impl Attention {
    pub fn format(&self) -> HeadFormat {
        HeadFormat { size: self.heads.size, types: self.types }
    }

    /// The length of this layer's part of a page.
    pub fn bytes(&self) -> usize {
        self.heads.kv * self.format().bytes()
    }
}

/// Operation `i` of a graph writes `Value(i)`.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// The embeddings, from [`crate::Inputs`].
    Input,
    Norm {
        input: Value,
        norm: Norm,
    },
    /// With a routing, each slot goes through its expert's matrix, from its own row of `input` or from its token's.
    Project {
        input: Value,
        matrix: MatrixId,
        routing: Option<Value>,
    },
    Attend(Attention),
    /// `silu(gate) * up`.
    Gate {
        gate: Value,
        up: Value,
    },
    /// Picks each token's best experts. A slot's row is the expert's index, as bits, and its softmax weight.
    Route {
        logits: Value,
        used: usize,
    },
    /// Sums each token's slots by their weights.
    Mix {
        input: Value,
        routing: Value,
    },
    /// `base + delta * scale`.
    Add {
        base: Value,
        delta: Value,
        scale: f32,
    },
    /// Keeps the rows of the tokens whose logits are wanted.
    Pick {
        input: Value,
    },
}

impl Op {
    /// The values that this operation reads.
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Input => vec![],
            Self::Norm { input, .. } | Self::Route { logits: input, .. } | Self::Pick { input } => vec![input],
            Self::Project { input, routing, .. } => [input].into_iter().chain(routing).collect(),
            Self::Attend(Attention { query, key, value, .. }) => vec![query, key, value],
            Self::Gate { gate: a, up: b }
            | Self::Mix { input: a, routing: b }
            | Self::Add { base: a, delta: b, .. } => {
                vec![a, b]
            }
        }
    }
}

/// A whole model. Its last value is the logits.
///
/// The building methods assert that shapes agree, so a model checks its file's shapes first.
#[derive(Clone, Debug)]
pub struct Graph {
    pub embedding: Embedding,
    pub rope: Rope,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub ops: Vec<Op>,
    pub values: Vec<Shape>,
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    /// The bytes of one page, over all layers of its class.
    pub page_bytes: ByClass<usize>,
}

impl Graph {
    /// The embeddings: where every graph starts.
    pub const INPUT: Value = Value(0);
    /// The most inputs that a matrix may have.
    pub const MAX_COLUMNS: usize = 65536;
    /// The most experts that a layer may have, and the most that a token may use.
    pub const MAX_EXPERTS: usize = 1024;
    pub const MAX_USED: usize = 32;

    pub fn new(embedding: Embedding, rope: Rope, context: usize) -> Self {
        let values = vec![Shape { rows: Rows::Tokens, width: embedding.width }];
        let (matrices, vectors, page_bytes) = Default::default();
        Self { embedding, rope, context, ops: vec![Op::Input], values, matrices, vectors, page_bytes }
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.values[value.0]
    }

    pub fn logits(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    pub fn matrix(&mut self, matrix: Matrix) -> MatrixId {
        assert!(matrix.columns.is_multiple_of(layout::BLOCK) && matrix.columns <= Self::MAX_COLUMNS);
        self.matrices.push(matrix);
        MatrixId(self.matrices.len() - 1)
    }

    pub fn vector(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }

    pub fn norm(&mut self, input: Value, norm: Norm) -> Value {
        let shape = self.shape(input);
        assert!(shape.width == self.vectors[norm.weight.0].length && shape.width <= Norm::MAX_WIDTH);
        self.push(Op::Norm { input, norm }, shape.rows, shape.width)
    }

    pub fn project(&mut self, input: Value, matrix: MatrixId) -> Value {
        self.project_by(input, matrix, None)
    }

    pub fn project_experts(&mut self, input: Value, matrix: MatrixId, routing: Value) -> Value {
        self.project_by(input, matrix, Some(routing))
    }

    fn project_by(&mut self, input: Value, matrix: MatrixId, routing: Option<Value>) -> Value {
        let Matrix { columns, rows, .. } = self.matrices[matrix.0];
        assert_eq!(self.shape(input).width, columns);
        self.push(Op::Project { input, matrix, routing }, self.shape(routing.unwrap_or(input)).rows, rows)
    }

    pub fn attend(&mut self, query: Value, key: Value, value: Value, heads: Heads) -> Value {
        assert!(heads.size.is_multiple_of(16) && heads.size <= Heads::MAX_SIZE && heads.size == self.rope.width());
        assert!(heads.queries.is_multiple_of(heads.kv));
        let widths = [heads.queries, heads.kv, heads.kv].map(|count| count * heads.size);
        assert_eq!([query, key, value].map(|input| self.shape(input).width), widths);
        let (class, types) = (PageClass::Full, [KvType::F16; 2]);
        let layer = Attention { query, key, value, heads, class, offset: self.page_bytes[class], types };
        self.page_bytes[class] += layer.bytes();
        self.push(Op::Attend(layer), Rows::Tokens, widths[0])
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attend(layer) = op { Some(layer) } else { None })
    }

    /// The longest part that one layer has of a page.
    pub fn layer_page_bytes(&self) -> usize {
        self.attentions().map(Attention::bytes).max().unwrap_or(0)
    }

    /// The same model, with its keys and its values stored as these types.
    pub fn with_kv_types(mut self, types: [KvType; 2]) -> Self {
        self.page_bytes = ByClass::default();
        for op in &mut self.ops {
            let Op::Attend(layer) = op else { continue };
            (layer.types, layer.offset) = (types, self.page_bytes[layer.class]);
            assert!(layer.format().is_plain() || layer.heads.size.is_multiple_of(layout::BLOCK));
            self.page_bytes[layer.class] += layer.bytes();
        }
        self
    }

    /// Writes the positions of a page from `first` on. `row` gives a key or a value of some size.
    pub fn fill_page<'a>(&self, page: &mut [u8], first: usize, mut row: impl FnMut(usize) -> &'a [half::f16]) {
        for layer in self.attentions() {
            let format = layer.format();
            for head in page[layer.offset..][..layer.bytes()].chunks_mut(format.bytes()) {
                for (side, position) in [0, 1].into_iter().flat_map(|it| (first..layout::PAGE).map(move |at| (it, at)))
                {
                    let put = |at: usize, bytes: &[u8]| head[at..][..bytes.len()].copy_from_slice(bytes);
                    format.store(side, position, row(format.size), put);
                }
            }
        }
    }

    pub fn gate(&mut self, gate: Value, up: Value) -> Value {
        let shape = self.shape(gate);
        assert_eq!(shape, self.shape(up));
        self.push(Op::Gate { gate, up }, shape.rows, shape.width)
    }

    pub fn route(&mut self, logits: Value, used: usize) -> Value {
        let experts = self.shape(logits).width;
        assert!((1..=experts.min(Self::MAX_USED)).contains(&used) && experts <= Self::MAX_EXPERTS);
        self.push(Op::Route { logits, used }, Rows::Slots(used), 2)
    }

    pub fn mix(&mut self, input: Value, routing: Value) -> Value {
        assert_eq!(self.shape(input).rows, self.shape(routing).rows);
        self.push(Op::Mix { input, routing }, Rows::Tokens, self.shape(input).width)
    }

    pub fn add(&mut self, base: Value, delta: Value, scale: f32) -> Value {
        let shape = self.shape(base);
        assert_eq!(shape, self.shape(delta));
        self.push(Op::Add { base, delta, scale }, shape.rows, shape.width)
    }

    pub fn pick(&mut self, input: Value) -> Value {
        self.push(Op::Pick { input }, Rows::Outputs, self.shape(input).width)
    }

    fn push(&mut self, op: Op, rows: Rows, width: usize) -> Value {
        self.ops.push(op);
        self.values.push(Shape { rows, width });
        self.logits()
    }
}
