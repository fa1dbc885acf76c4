//! RAM that requests hold for a long time, shared so that a large request never shuts out a small one.

use std::sync::{Arc, Mutex, MutexGuard};

use outcore::HeapTrimmer;

/// A request is small while it holds at most one part in this many of a pool.
const SMALL_SHARE: usize = 32;
/// One part in this many of a pool is kept for small requests.
const KEPT_SHARE: usize = 4;
/// The heap gives its free pages back once one part in this many of a pool has been freed.
const TRIM_SHARE: usize = 4;

/// Nobody waits for a pool, since those who hold it may be waiting too. A charge is granted or refused at once.
pub(crate) struct Pool {
    size: usize,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    held: usize,
    freed_since_trim: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// The request would not fit even alone.
    TooLarge { needed: usize, most: usize },
    /// Other requests have the room.
    Busy,
}

/// What one request holds of a pool, over all its charges.
#[derive(Clone)]
pub(crate) struct Account {
    pool: Arc<Pool>,
    held: Arc<Mutex<usize>>,
}

/// Bytes that go back to their pool when it is dropped.
pub(crate) struct Charge {
    account: Account,
    bytes: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds a pool's lock")
}

impl Pool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, usage: Mutex::default() })
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account { pool: self.clone(), held: Arc::default() }
    }

    pub fn held(&self) -> usize {
        lock(&self.usage).held
    }

    /// Refuses what no request could hold, even in an empty pool.
    pub fn check_size(&self, needed: usize) -> Result<(), Shortage> {
        let most = self.size / 2;
        if needed <= most { Ok(()) } else { Err(Shortage::TooLarge { needed, most }) }
    }

    /// Freed blocks stay resident, and may be too small for what comes next.
    pub fn trim_if_due(&self) {
        let mut usage = lock(&self.usage);
        if usage.freed_since_trim > self.size / TRIM_SHARE {
            usage.freed_since_trim = 0;
            drop(usage);
            drop(HeapTrimmer);
        }
    }
}

impl Account {
    pub fn empty(&self) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge, Shortage> {
        let mut charge = self.empty();
        charge.grow(bytes).map(|()| charge)
    }
}

impl Charge {
    /// A request may hold no more than it leaves free, so the largest is refused first. That free room also serves for
    /// the moment in which what the request holds is copied.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        let pool = &self.account.pool;
        let (mut usage, mut held) = (lock(&pool.usage), lock(&self.account.held));
        let needed = held.saturating_add(bytes);
        pool.check_size(needed)?;
        let kept = if needed <= pool.size / SMALL_SHARE { 0 } else { pool.size / KEPT_SHARE };
        if bytes > 0 && usage.held + bytes + needed.max(kept) > pool.size {
            return Err(Shortage::Busy);
        }
        usage.held += bytes;
        *held = needed;
        self.bytes += bytes;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        let mut usage = lock(&self.account.pool.usage);
        self.bytes -= bytes;
        usage.held -= bytes;
        usage.freed_since_trim += bytes;
        *lock(&self.account.held) -= bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    const SIZE: usize = 32_000;

    #[test]
    fn a_request_alone_gets_half_and_a_larger_one_is_told_the_numbers() {
        let account = Pool::new(SIZE).account();
        let mut charge = account.charge(SIZE / 2).unwrap();
        assert_eq!(charge.grow(1), Err(Shortage::TooLarge { needed: SIZE / 2 + 1, most: SIZE / 2 }));
        assert_eq!(account.pool.account().charge(SIZE / 4 + 1).err(), Some(Shortage::Busy));
    }

    #[test]
    fn large_requests_never_take_the_room_of_a_small_one_and_all_comes_back() {
        let config = ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let steps = vec((0..40_usize, SIZE / SMALL_SHARE + 1..SIZE / 3, any::<bool>()), 0..120);
        let holds = |steps: Vec<(usize, usize, bool)>| {
            let pool = Pool::new(SIZE);
            let mut charges: Vec<Charge> = (0..40).map(|_| pool.account().empty()).collect();
            for (request, bytes, grows) in steps {
                if grows {
                    charges[request].grow(bytes).ok();
                } else {
                    charges[request] = pool.account().empty();
                }
                prop_assert_eq!(pool.held(), charges.iter().map(|charge| charge.bytes).sum::<usize>());
                prop_assert!(pool.account().charge(SIZE / SMALL_SHARE).is_ok());
            }
            drop(charges);
            prop_assert_eq!(pool.held(), 0);
            Ok(())
        };
        TestRunner::new(config).run(&steps, holds).unwrap();
    }
}
