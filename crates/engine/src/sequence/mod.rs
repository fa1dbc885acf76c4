//! One sequence: its tokens, its pages and its checkpoints.

mod checkpoints;
mod ids;
mod prefix_lookup;
mod recent;
mod state;

pub use self::ids::{PrefixId, SequenceId};
pub(crate) use self::state::{Budget, Checkpoints, Origin, Salt, Sequence, SequenceStart};
