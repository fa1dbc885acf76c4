//! The download of one file, in bounded ranges over several connections.
//!
//! Workers claim the earliest bytes that nobody has, and write them in place. The calling thread hashes the file as
//! its start grows, keeps the record from which a later command resumes, and reports the progress.

use std::ops::Range;
use std::path::Path;
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, anyhow, bail};
use outcore_system::{read_at, write_at};
use ring::digest::{Context, SHA256};

use crate::cache::unwritable;
use crate::client::CONNECTIONS;
use crate::part::{Part, Ranges};
use crate::remote::{Entry, Remote};
use crate::retry::Failure;

/// Each range costs a request to the hub, which limits their rate.
const LONGEST_RANGE: u64 = 64 << 20;
const SHORTEST_RANGE: u64 = 4 << 20;
pub const BUFFER_BYTES: usize = 256 << 10;
/// Between reports of progress, and between records.
const TICK: Duration = Duration::from_millis(200);

/// Which bytes are here, and who fetches which of the others.
struct Schedule {
    size: u64,
    held: Ranges,
    claims: [Option<Range<u64>>; CONNECTIONS],
    /// One, until the server has shown that it serves ranges.
    connections: usize,
    /// The first failure that ends the download.
    error: Option<anyhow::Error>,
}

impl Schedule {
    fn claim(&mut self, worker: usize) -> Option<Range<u64>> {
        self.claims[worker] = None;
        let mut taken = self.held.clone();
        self.claims.iter().flatten().for_each(|claim| taken.insert(claim.clone()));
        let gap = taken.first_gap(self.size);
        let length = (self.size / (2 * CONNECTIONS as u64)).clamp(SHORTEST_RANGE, LONGEST_RANGE);
        let claim = gap.start..gap.end.min(gap.start + length);
        self.claims[worker] = Some(claim).filter(|claim| !claim.is_empty() && self.error.is_none());
        self.claims[worker].clone()
    }

    /// Gives all bytes to a worker whose server ignores ranges, unless another has them for that reason.
    fn claim_all(&mut self, worker: usize) -> bool {
        self.claims[worker] = None;
        let is_free = !self.claims.contains(&Some(0..self.size));
        self.claims[worker] = is_free.then_some(0..self.size);
        is_free
    }
}

struct Transfer<'a> {
    remote: &'a Remote<'a>,
    file: &'a Entry,
    path: &'a Path,
    part: &'a Part,
    schedule: Mutex<Schedule>,
    /// Wakes the calling thread before its next tick.
    wake: Condvar,
}

/// Completes the part at `path` to `file`, and checks it. `progress` is told how many bytes are here. Gives how many
/// of them are new.
pub fn download(remote: &Remote, file: &Entry, path: &Path, progress: &dyn Fn(u64)) -> Result<u64> {
    let unwritable = |error| unwritable(path, error);
    let (part, held) = Part::open(path, file.size).map_err(unwritable)?;
    let resumed = held.bytes();
    let schedule = Schedule { size: file.size, held, claims: Default::default(), connections: 1, error: None };
    let transfer = Transfer { remote, file, path, part: &part, schedule: Mutex::new(schedule), wake: Condvar::new() };
    let digest =
        thread::scope(|scope| transfer.lead(scope, progress).map_err(|error| transfer.fail(unwritable(error))));

    let Schedule { held, error, .. } = transfer.schedule.into_inner().unwrap();
    if let Some(error) = error {
        // If this fails too, the last record stands.
        let _ = part.save(&held);
        match held.bytes() {
            0 => bail!("cannot download {}: {error}", file.path),
            bytes => bail!(
                "the download of {} stopped at {bytes} of {} bytes: {error}; the same command resumes it",
                file.path,
                file.size
            ),
        }
    }
    let is_sound = file.sha256().is_none_or(|expected| digest.is_ok_and(|found| expected.eq_ignore_ascii_case(&found)));
    if !is_sound {
        part.file.set_len(0).map_err(unwritable)?;
    }
    part.close().map_err(unwritable)?;
    match is_sound {
        true => Ok(file.size - resumed),
        // The damage may be in what an earlier command left.
        false if resumed > 0 => download(remote, file, path, progress),
        false => Err(anyhow!(
            "{} arrived damaged: its SHA-256 is not the hub's\n  run the command again to download it afresh",
            file.path
        )),
    }
}

pub fn hex(hash: Context) -> String {
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Transfer<'_> {
    /// Starts the workers and follows them until all is hashed, or one has failed. Gives the SHA-256.
    fn lead<'s>(&'s self, scope: &'s thread::Scope<'s, '_>, progress: &dyn Fn(u64)) -> io::Result<String> {
        let size = self.file.size;
        let mut workers = 0;
        let mut hash = Context::new(&SHA256);
        let mut hashed = 0;
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut recorded = self.schedule.lock().unwrap().held.clone();
        let mut last_tick = Instant::now();
        progress(recorded.bytes());
        while hashed < size {
            let is_idle = |now: &mut Schedule| {
                now.error.is_none() && now.connections == workers && now.held.first_gap(size).start == hashed
            };
            let schedule = self.wake.wait_timeout_while(self.schedule.lock().unwrap(), TICK, is_idle).unwrap().0;
            if schedule.error.is_some() {
                break;
            }
            let held = schedule.held.clone();
            let connections = schedule.connections;
            drop(schedule);

            for worker in workers..connections {
                thread::Builder::new().spawn_scoped(scope, move || self.work(worker))?;
            }
            workers = connections;
            let ready = (held.first_gap(size).start - hashed).min(BUFFER_BYTES as u64);
            read_at(&self.part.file, hashed, &mut buffer[..ready as usize])?;
            hash.update(&buffer[..ready as usize]);
            hashed += ready;
            if last_tick.elapsed() >= TICK {
                progress(held.bytes());
                if held != recorded {
                    self.part.save(&held)?;
                    recorded = held;
                }
                last_tick = Instant::now();
            }
        }
        Ok(hex(hash))
    }

    fn work(&self, worker: usize) {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let Some(range) = self.schedule.lock().unwrap().claim(worker) else { return };
            if let Err(error) = self.remote.client.retrying(|| self.fetch(worker, range.clone(), &mut buffer)) {
                return self.fail(error);
            }
        }
    }

    /// One try at `range`. A connection that breaks after it brought new bytes is no failure: the rest is claimed anew.
    fn fetch(&self, worker: usize, range: Range<u64>, buffer: &mut [u8]) -> Result<(), Failure> {
        let mut stream = self.remote.stream(self.file, range.clone())?;
        if !stream.is_whole_file {
            self.schedule.lock().unwrap().connections = CONNECTIONS;
            self.wake.notify_one();
        } else if !self.schedule.lock().unwrap().claim_all(worker) {
            return Ok(());
        }
        loop {
            let read = match stream.next(buffer) {
                Ok(Some(read)) => read,
                Err(failure) if stream.rest.start <= range.start => return Err(failure),
                Ok(None) | Err(_) => return Ok(()),
            };
            let bytes = &buffer[..(read.end - read.start) as usize];
            write_at(&self.part.file, read.start, bytes).map_err(|error| unwritable(self.path, error))?;
            self.schedule.lock().unwrap().held.insert(read);
            self.wake.notify_one();
        }
    }

    fn fail(&self, error: anyhow::Error) {
        self.schedule.lock().unwrap().error.get_or_insert(error);
        self.remote.client.cancel();
        self.wake.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..ProptestConfig::default() })]

        /// Workers take turns in any order, and each connection is cut after some share of its range.
        #[test]
        fn each_byte_is_fetched_once_in_a_bounded_range(
            size in prop_oneof![0..40_u64 << 20, 50_000_000_000..60_000_000_000_u64],
            turns in vec((0..CONNECTIONS, 0..=100_u64), 0..64),
        ) {
            let claims = Default::default();
            let mut schedule = Schedule { size, held: Ranges::default(), claims, connections: 1, error: None };
            let mut fetched = 0;
            let in_order = (0..CONNECTIONS).cycle().map(|worker| (worker, 100)).take(1200);
            for (worker, percent) in turns.into_iter().chain(in_order) {
                if let Some(range) = schedule.claims[worker].clone() {
                    prop_assert!(range.end - range.start <= LONGEST_RANGE && range.end <= size);
                    let bytes = (range.end - range.start) * percent / 100;
                    schedule.held.insert(range.start..range.start + bytes);
                    fetched += bytes;
                }
                schedule.claim(worker);
            }
            prop_assert_eq!((schedule.held.bytes(), fetched), (size, size));
        }
    }
}
