//! The names that callers have for an engine's sequences and prefixes.

/// Names a frozen prefix: tokens whose pages stay in the pool until it is released. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PrefixId(u64);

/// Names one of an engine's sequences. An id is never given out twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// Ids go to and from numbers for other languages' sake. None is 0, and no sequence has a prefix's.
macro_rules! as_number {
    ($($id:ident),*) => {$(
        impl From<u64> for $id {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$id> for u64 {
            fn from(id: $id) -> Self {
                id.0
            }
        }
    )*};
}
as_number!(SequenceId, PrefixId);
