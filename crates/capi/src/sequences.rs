//! Prefixes and sequences, and their saved states.

use std::io::{self, Write};

use outcore::{Engine, Error, PrefixId, Restored, SequenceId};

use crate::arguments::{Buffer, given, list, unless_zero};
use crate::engine::{outcore_engine, with_engine};
use crate::status::{Outcome, invalid, outcore_status};

pub type outcore_sequence = u64;
/// Tokens whose pages stay in the pool until it is released.
pub type outcore_prefix = u64;

fn maybe(prefix: outcore_prefix) -> Option<PrefixId> {
    unless_zero(prefix).map(PrefixId::from)
}

/// Runs a call that gives a new id.
fn making<Id: Into<u64>>(
    engine: Option<&outcore_engine>,
    out: Option<&mut u64>,
    make: impl FnOnce(&mut Engine) -> Outcome<Id>,
) -> outcore_status {
    with_engine(engine, |engine| {
        let out = given(out, "the pointer for the id")?;
        make(engine).map(|id| *out = id.into())
    })
}

/// Computes `tokens` after a parent's, before it returns. Only one without a parent can choose its adapter.
/// To compute a prefix in slices, submit its tokens with OUTCORE_REQUEST_PROMPT_ONLY, and use outcore_prefix_freeze.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_prefix_new(
    engine: Option<&outcore_engine>,
    parent: outcore_prefix,
    adapter: usize,
    tokens: *const u32,
    count: usize,
    prefix: Option<&mut outcore_prefix>,
) -> outcore_status {
    making(engine, prefix, |engine| {
        // SAFETY: the crate's rule.
        let tokens = unsafe { list(tokens, count, "the tokens") }?;
        match (maybe(parent), adapter.checked_sub(1)) {
            (Some(_), Some(_)) => Err(invalid("a prefix has its parent's adapter\n  give 0 for its own")),
            (None, adapter) => Ok(engine.prefix_with(adapter, tokens)?),
            (parent, None) => Ok(engine.prefix(parent, tokens)?),
        }
    })
}

/// Makes a prefix of all a sequence's tokens. The sequence goes on as before.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_prefix_freeze(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    prefix: Option<&mut outcore_prefix>,
) -> outcore_status {
    making(engine, prefix, |engine| Ok(engine.freeze(sequence.into())?))
}

/// What was made from it keeps the pages that they share.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_prefix_release(engine: Option<&outcore_engine>, prefix: outcore_prefix) -> outcore_status {
    with_engine(engine, |engine| {
        engine.prefix_tokens(prefix.into())?;
        engine.release_prefix(prefix.into());
        Ok(())
    })
}

/// With a `budget` of so many tokens after its prefix, it reserves their pages now, and then never lacks one.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_new(
    engine: Option<&outcore_engine>,
    prefix: outcore_prefix,
    budget: usize,
    sequence: Option<&mut outcore_sequence>,
) -> outcore_status {
    making(engine, sequence, |engine| Ok(engine.sequence_with(maybe(prefix), unless_zero(budget))?))
}

/// The new one has the same tokens and budget, and no request.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_fork(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    fork: Option<&mut outcore_sequence>,
) -> outcore_status {
    making(engine, fork, |engine| Ok(engine.fork(sequence.into())?))
}

/// Drops its tokens and its request. It adopts `prefix`, if that is not 0, and has the whole of its budget again.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_reset(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    prefix: outcore_prefix,
) -> outcore_status {
    with_engine(engine, |engine| Ok(engine.reset(sequence.into(), maybe(prefix))?))
}

/// Empties it, and from then on it uses this adapter, or for 0 none.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_set_adapter(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    adapter: usize,
) -> outcore_status {
    with_engine(engine, |engine| Ok(engine.set_adapter(sequence.into(), adapter.checked_sub(1))?))
}

/// Keeps its first `length` tokens, and drops its request.
#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_truncate(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    length: usize,
) -> outcore_status {
    with_engine(engine, |engine| Ok(engine.truncate(sequence.into(), length)?))
}

/// All of them, from its prefix's to those of its answer so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_sequence_tokens(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut usize>,
) -> outcore_status {
    // SAFETY: the crate's rule.
    with_engine(engine, |engine| unsafe { Buffer::new(tokens, capacity, count) }?.fill(engine.tokens(sequence.into())?))
}

#[unsafe(no_mangle)]
pub extern "C" fn outcore_sequence_release(
    engine: Option<&outcore_engine>,
    sequence: outcore_sequence,
) -> outcore_status {
    with_engine(engine, |engine| {
        engine.tokens(sequence.into())?;
        engine.release(sequence.into());
        Ok(())
    })
}

/// Fills a buffer, and goes on counting past its end.
struct Counting<'a>(Buffer<'a, u8>, usize);

impl Write for Counting<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.put(self.1, bytes);
        self.1 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a sequence, with its budget and its request, or a prefix. A buffer that is too short may have been written to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_save(
    engine: Option<&outcore_engine>,
    sequence_or_prefix: u64,
    bytes: *mut u8,
    capacity: usize,
    length: Option<&mut usize>,
) -> outcore_status {
    with_engine(engine, |engine| {
        // SAFETY: the crate's rule.
        let mut out = Counting(unsafe { Buffer::new(bytes, capacity, length) }?, 0);
        // No sequence has the number of a prefix.
        match engine.save(SequenceId::from(sequence_or_prefix), &mut out) {
            Err(Error::Released) => engine.save_prefix(sequence_or_prefix.into(), &mut out)?,
            saved => saved?,
        }
        out.0.end(out.1)
    })
}

/// Makes a new sequence or prefix, whichever was saved. Checksums find damage and not forgery, so trust the source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn outcore_restore(
    engine: Option<&outcore_engine>,
    bytes: *const u8,
    length: usize,
    sequence_or_prefix: Option<&mut u64>,
) -> outcore_status {
    making(engine, sequence_or_prefix, |engine| {
        // SAFETY: the crate's rule.
        let mut bytes = unsafe { list(bytes, length, "the bytes") }?;
        Ok(match engine.restore(&mut bytes)? {
            Restored::Sequence(id) => u64::from(id),
            Restored::Prefix(id) => id.into(),
        })
    })
}
