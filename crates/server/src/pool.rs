//! RAM that requests hold for a long time, shared so that a large request never shuts out a small one.

use std::sync::{Arc, Mutex, MutexGuard};

use outcore::HeapTrimmer;

/// A request is small while it holds at most one part in this many of a pool.
const SMALL_SHARE: usize = 32;
/// One part in this many of a pool is kept for small requests.
const KEPT_SHARE: usize = 8;
/// One part in this many is never reserved, so that requests that have a reservation can outgrow it.
const UNRESERVED_SHARE: usize = 4;
/// The heap gives its free pages back once one part in this many of a pool has been freed.
const TRIM_SHARE: usize = 4;

/// Nobody waits for a pool, since the requests that hold it may be waiting too. A charge is granted or refused at once.
pub(crate) struct MemoryPool {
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
    TooLarge { needed: usize, limit: usize },
    /// Other requests have the room.
    Busy,
}

/// What one request holds of a pool, over all its charges.
#[derive(Clone)]
pub(crate) struct PoolAccount {
    pool: Arc<MemoryPool>,
    holding: Arc<Mutex<Holding>>,
}

#[derive(Default)]
struct Holding {
    charged: usize,
    reserved: usize,
}

/// Bytes that are set aside before they are needed, and go back to their pool when this is dropped.
pub(crate) struct Reservation {
    account: PoolAccount,
    bytes: usize,
}

/// Bytes that go back to their pool when this is dropped.
pub(crate) struct Charge {
    account: PoolAccount,
    bytes: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds a pool's lock")
}

impl MemoryPool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, usage: Mutex::default() })
    }

    pub fn account(self: &Arc<Self>) -> PoolAccount {
        PoolAccount { pool: self.clone(), holding: Arc::default() }
    }

    pub fn held(&self) -> usize {
        lock(&self.usage).held
    }

    /// Refuses what no request could hold, even in an empty pool.
    pub fn check_size(&self, needed: usize) -> Result<(), Shortage> {
        let limit = self.size / 2;
        if needed <= limit { Ok(()) } else { Err(Shortage::TooLarge { needed, limit }) }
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

impl PoolAccount {
    pub fn empty(&self) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
    }

    pub fn charge(&self, bytes: usize) -> Result<Charge, Shortage> {
        let mut charge = self.empty();
        charge.grow(bytes).map(|()| charge)
    }

    pub fn is_small(&self, bytes: usize) -> bool {
        bytes <= self.pool.size / SMALL_SHARE
    }

    /// Reserves `wanted`, or all that one request may if that is less. The request can still be charged for more.
    pub fn reserve(&self, wanted: usize) -> Result<Reservation, Shortage> {
        let size = self.pool.size;
        let limit = size / 2 - size / KEPT_SHARE;
        let bytes = wanted.min(limit);
        let mut usage = lock(&self.pool.usage);
        let mut holding = lock(&self.holding);
        if holding.charged + holding.reserved + bytes > limit || usage.held + bytes > size - size / UNRESERVED_SHARE {
            return Err(Shortage::Busy);
        }
        usage.held += bytes;
        holding.reserved += bytes;
        Ok(Reservation { account: self.clone(), bytes })
    }

    fn give_back(&self, bytes: usize, part: fn(&mut Holding) -> &mut usize) {
        let mut usage = lock(&self.pool.usage);
        usage.held -= bytes;
        usage.freed_since_trim += bytes;
        *part(&mut lock(&self.holding)) -= bytes;
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.give_back(self.bytes, |holding| &mut holding.reserved);
    }
}

impl Charge {
    /// A request may be charged no more than it leaves free, so the largest is refused first. That free room also
    /// serves for the moment in which what the request holds is copied.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        let pool = &self.account.pool;
        let mut usage = lock(&pool.usage);
        let mut holding = lock(&self.account.holding);
        let charged = holding.charged.saturating_add(bytes);
        pool.check_size(charged.saturating_add(holding.reserved))?;
        let kept = if self.account.is_small(charged) { 0 } else { pool.size / KEPT_SHARE };
        if bytes > 0 && usage.held + bytes + charged.max(kept) > pool.size {
            return Err(Shortage::Busy);
        }
        usage.held += bytes;
        holding.charged = charged;
        self.bytes += bytes;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.account.give_back(bytes, |holding| &mut holding.charged);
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
        let account = MemoryPool::new(SIZE).account();
        let mut charge = account.charge(SIZE / 2).unwrap();
        assert_eq!(charge.grow(1), Err(Shortage::TooLarge { needed: SIZE / 2 + 1, limit: SIZE / 2 }));
        assert_eq!(account.pool.account().charge(SIZE / 4 + 1).err(), Some(Shortage::Busy));
    }

    #[test]
    fn reservations_leave_their_holders_room_to_grow() {
        let pool = MemoryPool::new(SIZE);
        let accounts = [(); 3].map(|()| pool.account());
        let reservations = accounts.each_ref().map(|account| account.reserve(SIZE).ok());
        let sizes = reservations.each_ref().map(|reservation| reservation.as_ref().map(Reservation::bytes));
        assert_eq!(sizes, [Some(SIZE * 3 / 8), Some(SIZE * 3 / 8), None]);
        let charges = accounts[..2].iter().map(|account| account.charge(SIZE / 16).unwrap()).collect::<Vec<_>>();
        drop((reservations, charges));
        assert_eq!(pool.held(), 0);
    }

    #[test]
    fn large_requests_never_take_the_room_of_a_small_one_and_all_comes_back() {
        let config = ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let steps = vec((0..40_usize, SIZE / SMALL_SHARE + 1..SIZE / 3, any::<bool>()), 0..120);
        let holds = |steps: Vec<(usize, usize, bool)>| {
            let pool = MemoryPool::new(SIZE);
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
