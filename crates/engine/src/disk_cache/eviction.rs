//! Deletes the least recently used pages in two passes over the folder, in memory that does not grow with it.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use super::folder::{for_each_page, remove, trees};

/// A bucket of several pages holds at most one part in this many of all bytes.
const PARTS: usize = 4096;
/// Other processes may use pages between the passes, which then stay, so that another round is needed.
const ROUNDS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bucket {
    newest: SystemTime,
    bytes: u64,
}

/// How the bytes are spread over the times of their last use. It is exact for fewer than `4 * PARTS` pages.
#[derive(Default)]
struct Histogram {
    buckets: Vec<Bucket>,
    total: u64,
}

impl Histogram {
    fn add(&mut self, last_used: SystemTime, bytes: u64) {
        self.buckets.push(Bucket { newest: last_used, bytes });
        self.total += bytes;
        if self.buckets.len() == 4 * PARTS {
            let largest = self.total / PARTS as u64;
            self.buckets.sort_unstable();
            self.buckets.dedup_by(|next, kept| {
                let merges = kept.bytes + next.bytes <= largest;
                if merges {
                    *kept = Bucket { newest: next.newest, bytes: kept.bytes + next.bytes };
                }
                merges
            });
        }
    }

    /// A time such that at least so many `bytes` have not been used since.
    fn cutoff(mut self, bytes: u64) -> Option<SystemTime> {
        self.buckets.sort_unstable();
        let mut older = 0;
        let reaches = |bucket: &&Bucket| {
            older += bucket.bytes;
            older >= bytes
        };
        self.buckets.iter().find(reaches).map(|bucket| bucket.newest)
    }
}

/// Deletes pages until at most `most` bytes are left, and returns how many are.
pub(super) fn evict(folder: &Path, most: u64) -> io::Result<u64> {
    let mut left = 0;
    for _ in 0..ROUNDS {
        let trees = trees(folder)?;
        let mut histogram = Histogram::default();
        for tree in &trees {
            for_each_page(tree, |page| {
                histogram.add(page.last_used, page.bytes);
                Ok(())
            })?;
        }
        left = histogram.total;
        let Some(cutoff) = histogram.cutoff(left.saturating_sub(most)).filter(|_| left > most) else { break };
        for tree in &trees {
            for_each_page(tree, |page| {
                if page.last_used < cutoff || page.last_used == cutoff && left > most {
                    remove(&page.entry.path())?;
                    left = left.saturating_sub(page.bytes);
                }
                Ok(())
            })?;
        }
        if left <= most {
            break;
        }
    }
    Ok(left)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use outcore_ops::Random;

    use super::*;

    #[test]
    fn a_cutoff_among_200_000_pages_is_close_and_takes_little_memory() {
        let mut random = Random(1);
        // One tree spans years, one a second, and one has large pages.
        let trees = [(30_000, 1 << 27, 4096), (169_000, 1, 8192), (1000, 1 << 20, 1 << 20)];
        let mut pages = Vec::new();
        for (count, seconds, bytes) in trees {
            let time = |_| Duration::new(1000 + random.below(seconds) as u64, random.below(1_000_000_000) as u32);
            pages.extend((0..count).map(time).map(|time| (SystemTime::UNIX_EPOCH + time, bytes)));
        }
        let total: u64 = pages.iter().map(|&(_, bytes)| bytes).sum();
        for wanted in [1, total / 10, total / 2, total] {
            let mut histogram = Histogram::default();
            pages.iter().for_each(|&(time, bytes)| histogram.add(time, bytes));
            assert!(histogram.buckets.capacity() * size_of::<Bucket>() < 1 << 19);
            let cutoff = histogram.cutoff(wanted).unwrap();
            let older: u64 = pages.iter().filter(|&&(time, _)| time <= cutoff).map(|&(_, bytes)| bytes).sum();
            assert!((wanted..wanted + total / 200).contains(&older), "{older} for {wanted}");
        }
    }
}
