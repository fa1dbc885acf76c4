//! What a back end asks of the engine while a step runs.

use crate::history::HistoryTask;
use crate::scalar::Choice;
use crate::{Attention, Error, ExpertLayer, Graph, MatrixId, Place, SpillSlot};

/// Where each expert is now, by its number in [`ExpertLayer::experts`].
#[derive(Clone, Debug, Default)]
pub struct Directory {
    /// The copy in the highest tier, or `None` for an expert that is only on disk.
    pub places: Vec<Option<Place>>,
    /// Whether that copy is in a slot of VRAM.
    pub cached: Vec<bool>,
    /// Recent uses. A miss counts 1 more than this against a victim.
    pub scores: Vec<f32>,
    /// For each class, the cached experts whose slots the next step may take, in order.
    pub victims: Vec<Vec<Victim>>,
}

impl Directory {
    /// The most victims of one class.
    pub const MAX_VICTIMS: usize = 1024;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Victim {
    pub expert: usize,
    /// Its copy in RAM.
    pub home: Place,
}

/// Work that a GPU leaves to the CPU. `input` has a row for each token.
pub enum Task<'a> {
    /// Whole strips of matrices. The results are, for each in turn, a row for each token with a value for each row
    /// of the strips.
    Rows { input: &'a [f32], strips: Vec<(MatrixId, &'a [u8])> },
    /// Tokens, each with an expert's index in the layer and its extent. The results are a row of the layer's output for each.
    Experts { layer: &'a ExpertLayer, input: &'a [f32], slots: Vec<(usize, usize, &'a [u8])> },
}

/// The engine's side of a step. A back end calls only what its [`crate::Placement`] asks for.
pub trait Host {
    fn directory(&self) -> &Directory;

    /// Whether it wants [`Self::between_layers`].
    fn is_sliced(&self) -> bool {
        false
    }

    /// Comes before each attention and each delta net, when all earlier work has finished. It may take any time.
    fn between_layers(&mut self) {}

    /// Puts a matrix's [`crate::Path::Supplied`] rows in their places. Every earlier product must have finished.
    fn supply(&mut self, _matrix: MatrixId) -> Result<(), Error> {
        unreachable!("no rows are supplied")
    }

    /// Reports a layer's routing, layer by layer. If experts are supplied, every earlier layer must have finished,
    /// and afterwards the directory has a place for each choice.
    fn routed(&mut self, _layer: usize, _choices: &[Choice]) -> Result<(), Error> {
        Ok(())
    }

    /// Reports that an expert of the layer last routed has been fetched into a victim's slot.
    fn claimed(&mut self, _victim: usize, _expert: usize) {
        unreachable!("no victims were offered")
    }

    fn compute(&mut self, _graph: &Graph, _task: Task) -> &[f32] {
        unreachable!("the CPU has no share")
    }

    /// Reads a layer's part of pages on disk, each into its buffer.
    fn supply_history(&mut self, _layer: &Attention, _pages: Vec<(SpillSlot, &mut [u8])>) -> Result<(), Error> {
        unreachable!("no history is on disk")
    }

    /// How many of a layer's bytes of history in RAM the CPU should attend over.
    fn history_share(&self, _bytes: usize) -> usize {
        0
    }

    fn attend(&mut self, _task: HistoryTask) {
        unreachable!("the CPU has no share")
    }
}

/// A directory alone is the host of a placement that needs nothing more.
impl Host for Directory {
    fn directory(&self) -> &Directory {
        self
    }
}
