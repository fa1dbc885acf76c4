//! Tells whether an open file still has the bytes that it was opened with.
//!
//! Times cannot tell: `touch` changes them and no byte, and a rewrite that restores the time of the last write looks
//! like a `chmod`. So once a file's digest is known, any change of its stamp has it hashed again.

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use twox_hash::XxHash3_128;

use crate::Error;
use crate::disk::Shard;

const PIECE_BYTES: usize = 1 << 20;
/// A file whose stamp changes during so many tries in a row is being written to.
const TRIES: usize = 4;

/// Seconds and nanoseconds since 1970.
type Time = [i64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub len: u64,
    pub written: Time,
    /// The last change of any kind, which programs that restore a file's times leave alone.
    pub changed: Time,
}

impl Stamp {
    pub fn numbers(self) -> [i64; 5] {
        [self.len as i64, self.written[0], self.written[1], self.changed[0], self.changed[1]]
    }

    /// Whether the file system's clock has moved on, so that any later write gives another stamp.
    fn is_settled(self) -> bool {
        let [seconds, nanoseconds] = self.changed;
        let tick = if nanoseconds == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.abs_diff(Duration::new(seconds.max(0) as u64, nanoseconds as u32)) > tick
    }
}

/// What is known of one file, however often it is open.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Known {
    /// The last stamp with which the file had the right bytes, and the last with which it had not.
    pub good: Stamp,
    bad: Option<Stamp>,
    pub digest: Option<u128>,
}

impl Known {
    pub fn new(at_open: Stamp) -> Self {
        Self { good: at_open, bad: None, digest: None }
    }
}

/// The digests of a model's files.
#[derive(Debug)]
pub struct Hashed {
    pub digests: Vec<u128>,
    /// As [`crate::ModelFile::stamps`], while the files were read.
    pub stamps: Vec<i64>,
    /// Whether files with these stamps are sure to have these bytes. Files that have only just been written are not.
    pub settled: bool,
}

/// `progress` is told the bytes done and their total.
pub(crate) fn hash(shards: &[Shard], progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>) -> Result<Hashed, Error> {
    let total = shards.iter().map(Shard::len).sum();
    let mut hashed = Hashed { digests: Vec::new(), stamps: Vec::new(), settled: true };
    let mut before = 0;
    for shard in shards {
        let mut attempt = || {
            // This refuses a file that is no longer the one whose header was read.
            shard.watched(|| ())?;
            let stamp = shard.stamp_now()?;
            let settled = stamp.is_settled();
            let digest = shard.digest(&mut |done| progress(before + done, total))?;
            if shard.stamp_now()? != stamp {
                return Ok(None);
            }
            hashed.settled &= settled;
            Ok(Some(Known { digest: Some(digest), ..Known::new(stamp) }))
        };
        let known = (0..TRIES).find_map(|_| attempt().transpose()).unwrap_or_else(|| Err(shard.changed()))?;
        *shard.known() = known;
        hashed.digests.extend(known.digest);
        hashed.stamps.extend(known.good.numbers());
        before += shard.len();
    }
    Ok(hashed)
}

impl Shard {
    /// Does a `read`, of which it returns the result only if the file had the right bytes all along.
    pub fn watched<T>(&self, mut read: impl FnMut() -> T) -> Result<T, Error> {
        for _ in 0..TRIES {
            let Known { good, digest, .. } = *self.known();
            let result = read();
            // Asked after the read, so that a write that overlaps it is seen too.
            let now = self.stamp_now()?;
            match digest {
                _ if now == good => return Ok(result),
                Some(_) if now.len == good.len => self.verify()?,
                None if now.len == good.len && now.written == good.written => return Ok(result),
                _ => break,
            }
        }
        Err(self.changed())
    }

    /// Hashes the file, unless another reader has done so since its last change. The others wait meanwhile.
    fn verify(&self) -> Result<(), Error> {
        let mut known = self.known();
        let now = self.stamp_now()?;
        if now != known.good && Some(now) != known.bad {
            let digest = self.digest(&mut |_| ControlFlow::Continue(()))?;
            if Some(digest) == known.digest { known.good = now } else { known.bad = Some(now) }
        }
        if now == known.good { Ok(()) } else { Err(self.changed()) }
    }

    fn digest(&self, progress: &mut dyn FnMut(u64) -> ControlFlow<()>) -> Result<u128, Error> {
        let mut hasher = XxHash3_128::new();
        let mut buffer = vec![0; PIECE_BYTES];
        for offset in (0..self.len()).step_by(PIECE_BYTES) {
            let piece = &mut buffer[..(self.len() - offset).min(PIECE_BYTES as u64) as usize];
            match self.read_unwatched(offset, piece) {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => return Err(self.changed()),
                read => read.map_err(Error::read(&self.path))?,
            }
            hasher.write(piece);
            progress(offset + piece.len() as u64).continue_value().ok_or(Error::Interrupted)?;
        }
        Ok(hasher.finish_128())
    }

    fn changed(&self) -> Error {
        Error::Changed { path: self.path.clone() }
    }
}
