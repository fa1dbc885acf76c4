//! Who holds how much of each memory. A model allocates nothing that its [`Lease`] does not hold.
//!
//! The planner is offered all that no other lease holds, and the lease then shrinks to what the plan needs. Loading, a
//! new layout, sleep and wake each change a lease in that way, and so no model's plan can take what another's counts on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outcore_memory::{Account, Bytes, Entry};
use outcore_ops::{Memories, MemoryId, SlabOwner, Tier};

/// An amount of a device's VRAM and of RAM. Where that VRAM is the system's RAM, it counts in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    pub vram: Bytes,
    pub ram: Bytes,
    /// The part of `ram` that is pinned.
    pub pinned: Bytes,
}

impl Share {
    pub const UNLIMITED: Self = Self { vram: Bytes(u64::MAX), ram: Bytes(u64::MAX), pinned: Bytes(u64::MAX) };

    fn combine(self, other: Self, each: fn(Bytes, Bytes) -> Bytes) -> Self {
        Self {
            vram: each(self.vram, other.vram),
            ram: each(self.ram, other.ram),
            pinned: each(self.pinned, other.pinned),
        }
    }

    pub fn max(self, other: Self) -> Self {
        self.combine(other, Bytes::max)
    }

    pub fn min(self, other: Self) -> Self {
        self.combine(other, Bytes::min)
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        self.combine(other, Bytes::saturating_sub)
    }
}

/// What a lease could hold now.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    /// The budget of the device's VRAM, if it has one, of RAM, and of its pinned part. All include what is `taken`.
    pub vram: Option<Bytes>,
    pub ram: Bytes,
    pub pinned: Bytes,
    /// What the process itself and the other leases hold, in all and by account.
    pub taken: Share,
    pub accounts: Vec<Entry>,
    /// The part of `taken` that neither serves this lease nor is served by it, and so is outside its limit.
    pub unrelated: Share,
}

impl Offer {
    /// The most that the lease could hold.
    pub fn reach(&self) -> Share {
        let free = Share { vram: self.vram.unwrap_or_default(), ram: self.ram, pinned: self.pinned }
            .saturating_sub(self.taken);
        Share { pinned: free.pinned.min(free.ram), ..free }
    }
}

/// A lease cannot grow so far. It holds what it held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shortage {
    pub memory: MemoryId,
    pub needed: Bytes,
    pub budget: Bytes,
}

struct Holding {
    memories: Memories,
    share: Share,
    /// The lease that this one serves, and the account under which that one sees it.
    serves: Option<(SlabOwner, Account)>,
}

struct Books {
    /// The budget of pageable RAM bounds all RAM that is held, pinned or not.
    budgets: BTreeMap<MemoryId, Bytes>,
    /// The VRAM that is the system's RAM.
    in_ram: BTreeSet<MemoryId>,
    /// The RAM that the process takes whatever models it runs.
    allowances: Vec<(Account, Bytes)>,
    holdings: BTreeMap<SlabOwner, Holding>,
}

impl Books {
    fn offer(&self, owner: SlabOwner, limit: Share) -> Offer {
        let own = &self.holdings[&owner];
        let device = own.memories.device;
        let vram = device.and_then(|device| self.budgets.get(&device).copied());
        let in_ram = |&(account, bytes): &(Account, Bytes)| Entry { tier: Tier::Ram, account, bytes };
        let mut accounts: Vec<Entry> = self.allowances.iter().map(in_ram).collect();
        let mut taken = Share { ram: accounts.iter().map(|entry| entry.bytes).sum(), ..Share::default() };
        let mut unrelated = taken;
        for (other_owner, other) in self.holdings.iter().filter(|(other, _)| **other != owner) {
            let served = other.serves.filter(|(served, _)| *served == owner);
            let account = served.map_or(Account::OtherModels, |(_, account)| account);
            let on_device = if other.memories.device == device { other.share.vram } else { Bytes::ZERO };
            let is_related = served.is_some() || own.serves.is_some_and(|(served, _)| served == *other_owner);
            for sum in [&mut taken].into_iter().chain((!is_related).then_some(&mut unrelated)) {
                sum.vram += on_device;
                sum.ram += other.share.ram;
                sum.pinned += other.share.pinned;
            }
            // The planner charges shared VRAM to RAM by itself.
            let ram = other.share.ram.saturating_sub(if device.is_some_and(|it| self.in_ram.contains(&it)) {
                on_device
            } else {
                Bytes::ZERO
            });
            accounts.extend([Entry { tier: Tier::Vram, account, bytes: on_device }, in_ram(&(account, ram))]);
        }
        // What a lease holds stays on offer to it, though a budget may have been lowered since.
        let keeping = |budget: Bytes, taken, own| if own > Bytes::ZERO { budget.max(taken + own) } else { budget };
        let within = |budget: Bytes, taken: Bytes, limit: Bytes| budget.min(Bytes(taken.0.saturating_add(limit.0)));
        Offer {
            vram: vram.map(|budget| within(keeping(budget, taken.vram, own.share.vram), unrelated.vram, limit.vram)),
            ram: within(keeping(self.budgets[&MemoryId::Pageable], taken.ram, own.share.ram), unrelated.ram, limit.ram),
            pinned: within(self.budgets[&MemoryId::Pinned], unrelated.pinned, limit.pinned).max(taken.pinned),
            taken,
            accounts,
            unrelated,
        }
    }
}

/// Clones are the same ledger.
#[derive(Clone)]
pub(crate) struct Ledger(Arc<Mutex<Books>>);

impl Ledger {
    pub fn new(budgets: BTreeMap<MemoryId, Bytes>, allowances: Vec<(Account, Bytes)>) -> Self {
        Self(Arc::new(Mutex::new(Books { budgets, in_ram: BTreeSet::new(), allowances, holdings: BTreeMap::new() })))
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn budget(&self, memory: MemoryId) -> Option<Bytes> {
        self.books().budgets.get(&memory).copied()
    }

    pub fn add_device(&self, memory: MemoryId, budget: Option<Bytes>, is_in_ram: bool) {
        let mut books = self.books();
        books.budgets.extend(budget.map(|budget| (memory, budget)));
        books.in_ram.extend(is_in_ram.then_some(memory));
    }

    /// Leases keep what they hold, even if that is now too much.
    pub fn set_budget(&self, memory: MemoryId, budget: Bytes) {
        self.books().budgets.insert(memory, budget);
    }

    /// What the process and all leases hold of RAM, and of one device's VRAM.
    pub fn held(&self, device: Option<MemoryId>) -> Share {
        let books = self.books();
        let on_device = books.holdings.values().filter(|holding| holding.memories.device == device);
        let shares = || books.holdings.values().map(|holding| holding.share);
        let allowances = books.allowances.iter().map(|&(_, bytes)| bytes);
        Share {
            vram: on_device.map(|it| it.share.vram).sum(),
            ram: shares().map(|it| it.ram).chain(allowances).sum(),
            pinned: shares().map(|it| it.pinned).sum(),
        }
    }

    /// A lease that holds nothing yet, and may come to hold `limit`.
    pub fn lease(&self, memories: Memories, limit: Share) -> Lease {
        let owner = SlabOwner::unique();
        self.books().holdings.insert(owner, Holding { memories, share: Share::default(), serves: None });
        Lease { ledger: self.clone(), owner, limit }
    }
}

/// One model's share of a runtime's memories. It is given back when it is dropped.
pub(crate) struct Lease {
    ledger: Ledger,
    /// Of the model's slabs.
    pub owner: SlabOwner,
    /// The most that it may hold with the leases that serve it, whatever is free.
    pub limit: Share,
}

impl Lease {
    /// Has the plans of `served` show this lease under an account of its own.
    pub fn serve(&self, served: &Self, account: Account) {
        self.change(|holding| holding.serves = Some((served.owner, account)));
    }

    pub fn held(&self) -> Share {
        self.ledger.books().holdings[&self.owner].share
    }

    pub fn offer(&self) -> Offer {
        self.ledger.books().offer(self.owner, self.limit)
    }

    /// Holds `share` in place of what it held. It can always keep what it has.
    pub fn resize(&self, share: Share) -> Result<(), Shortage> {
        let mut books = self.ledger.books();
        let offer = books.offer(self.owner, self.limit);
        let holding = books.holdings.get_mut(&self.owner).expect("a lease is in its ledger");
        let reach = offer.reach().max(holding.share);
        if let Some(memory) = holding.memories.device.filter(|_| share.vram > reach.vram) {
            return Err(Shortage {
                memory,
                needed: offer.taken.vram + share.vram,
                budget: offer.vram.unwrap_or_default(),
            });
        } else if share.ram > reach.ram {
            return Err(Shortage {
                memory: MemoryId::Pageable,
                needed: offer.taken.ram + share.ram,
                budget: offer.ram,
            });
        } else if share.pinned > reach.pinned {
            return Err(Shortage {
                memory: MemoryId::Pinned,
                needed: offer.taken.pinned + share.pinned,
                budget: offer.pinned,
            });
        }
        holding.share = share;
        Ok(())
    }

    /// Gives back all that it holds beyond `share`.
    pub fn shrink_to(&self, share: Share) {
        self.change(|holding| holding.share = holding.share.min(share));
    }

    /// Takes all RAM that it can reach, and returns the offer that this was.
    pub fn take_free_ram(&self) -> Offer {
        let mut books = self.ledger.books();
        let offer = books.offer(self.owner, self.limit);
        let share = &mut books.holdings.get_mut(&self.owner).expect("a lease is in its ledger").share;
        *share = share.max(Share { vram: Bytes::ZERO, ..offer.reach() });
        offer
    }

    fn change(&self, change: impl FnOnce(&mut Holding)) {
        change(self.ledger.books().holdings.get_mut(&self.owner).expect("a lease is in its ledger"));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.ledger.books().holdings.remove(&self.owner);
    }
}

#[cfg(test)]
mod tests {
    use outcore_ops::{DeviceId, Random};

    use super::*;

    const GPU: Memories = Memories::gpu(DeviceId(0));

    fn ledger() -> Ledger {
        let budgets =
            [(GPU.of(Tier::Vram), Bytes(100)), (MemoryId::Pinned, Bytes(90)), (MemoryId::Pageable, Bytes(300))];
        Ledger::new(budgets.into(), vec![(Account::Process, Bytes(20))])
    }

    #[test]
    fn leases_get_what_is_free_and_never_more() {
        let mut random = Random(1);
        let ledger = ledger();
        let mut leases: Vec<(Lease, Memories, Share)> = Vec::new();
        let mut outcomes = [0; 2];
        for _ in 0..3000 {
            let mut amount = |most| Bytes::of(random.below(most));
            let wanted = Share { vram: amount(70), ram: amount(150), pinned: amount(50) };
            let wanted = Share { pinned: wanted.pinned.min(wanted.ram), ..wanted };
            let limit = Share { vram: amount(200), ram: amount(400), pinned: amount(300) };
            let index = random.below(5);
            if index >= leases.len() {
                let memories = [GPU, Memories::CPU][random.below(2)];
                leases.push((ledger.lease(memories, limit), memories, Share::default()));
            } else if random.below(10) == 0 {
                leases.swap_remove(index);
            } else {
                let (lease, memories, own) = &leases[index];
                let wanted = if memories.device.is_some() { wanted } else { Share { vram: Bytes::ZERO, ..wanted } };
                let others = ledger.held(GPU.device).saturating_sub(*own);

                let fits = wanted.vram <= lease.limit.vram.min(Bytes(100) - others.vram)
                    && wanted.ram <= lease.limit.ram.min(Bytes(300) - others.ram)
                    && wanted.pinned <= lease.limit.pinned.min(Bytes(90) - others.pinned);
                assert_eq!(lease.resize(wanted).is_ok(), fits);
                outcomes[usize::from(fits)] += 1;
                leases[index].2 = if fits { wanted } else { *own };
            }
            assert!(leases.iter().all(|(lease, _, share)| lease.held() == *share));
            let held = ledger.held(GPU.device);
            assert_eq!(held.ram, Bytes(20) + leases.iter().map(|(.., share)| share.ram).sum());
            assert!(held.vram <= Bytes(100) && held.ram <= Bytes(300) && held.pinned <= Bytes(90));
        }
        assert!(outcomes.iter().all(|&count| count > 500), "{outcomes:?}");
    }

    #[test]
    fn a_lower_budget_takes_nothing_from_a_lease() {
        let ledger = ledger();
        let [awake, waking] = [(); 2].map(|()| ledger.lease(GPU, Share::UNLIMITED));
        awake.resize(Share { vram: Bytes(80), ram: Bytes(5), pinned: Bytes(5) }).unwrap();
        ledger.set_budget(GPU.of(Tier::Vram), Bytes(50));
        assert_eq!([&awake, &waking].map(|lease| lease.offer().reach().vram), [Bytes(80), Bytes::ZERO]);
    }

    #[test]
    fn only_the_model_that_a_drafter_serves_sees_it_as_one() {
        let ledger = ledger();
        let [target, draft, other] = [(); 3].map(|()| ledger.lease(GPU, Share::UNLIMITED));
        draft.serve(&target, Account::Drafter);
        draft.resize(Share { vram: Bytes(30), ram: Bytes(5), pinned: Bytes(5) }).unwrap();
        let entry = |account| Entry { tier: Tier::Vram, account, bytes: Bytes(30) };
        assert!(target.offer().accounts.contains(&entry(Account::Drafter)));
        assert!(other.offer().accounts.contains(&entry(Account::OtherModels)));
        assert_eq!(other.offer().reach(), Share { vram: Bytes(70), ram: Bytes(275), pinned: Bytes(85) });
    }
}
