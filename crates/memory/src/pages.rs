//! KV pages, and the tables that sequences find them by.

use outcore_ops::layout::PAGE;
use outcore_ops::{ByClass, PageClass, Place, Tier};

use crate::arena::granules;
use crate::{Account, Arena, Maker};

/// The pool grows by at least this, and by a quarter of its size, so that a long context takes few slabs.
const GROWTH_BYTES: usize = 32 << 20;

/// One sequence's pages, in order. They go back to the pool through [`PagePool::truncate`].
#[derive(Debug, Default)]
pub struct PageTable(ByClass<Vec<Place>>);

impl PageTable {
    pub fn pages(&self) -> ByClass<&[Place]> {
        ByClass(self.0.0.each_ref().map(Vec::as_slice))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PageError {
    #[error("the budgets have no room for a context of {positions} tokens\n  raise --ram, or lower --ctx-size")]
    Full { positions: usize },
    #[error(transparent)]
    Refused(#[from] outcore_ops::Error),
}

/// Hands out pages, from VRAM while its budget lasts and then from RAM. It makes slabs only as they are needed.
#[derive(Clone, Debug)]
pub struct PagePool {
    arena: Arena,
    page_bytes: ByClass<usize>,
    /// The most pages of each class.
    capacity: usize,
    /// The pages that slabs have been made for.
    backed: ByClass<usize>,
}

impl PagePool {
    pub(crate) fn new(arena: Arena, page_bytes: ByClass<usize>, capacity: usize) -> Self {
        Self { arena, page_bytes: ByClass(page_bytes.0.map(granules)), capacity, backed: ByClass::default() }
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// Makes the slabs that the plan put weights and working memory in.
    pub fn make_slabs(&mut self, maker: Maker) -> Result<(), outcore_ops::Error> {
        self.arena.make_slabs(maker)
    }

    /// Gives `table` pages for at least `positions`. After a failure it holds what it held before.
    pub fn extend(&mut self, table: &mut PageTable, positions: usize, maker: Maker) -> Result<(), PageError> {
        let (before, wanted) = (table.0[PageClass::Full].len() * PAGE, positions.div_ceil(PAGE));
        for class in PageClass::ALL {
            while table.0[class].len() < wanted {
                match self.take(class, wanted - table.0[class].len(), maker) {
                    Ok(Some(page)) => table.0[class].push(page),
                    failure => {
                        self.truncate(table, before);
                        return Err(failure.err().map_or(PageError::Full { positions }, PageError::Refused));
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes back the pages that hold none of the first `positions`.
    pub fn truncate(&mut self, table: &mut PageTable, positions: usize) {
        for class in PageClass::ALL {
            let kept = positions.div_ceil(PAGE).min(table.0[class].len());
            for page in table.0[class].drain(kept..) {
                self.arena.give_back(page, Account::Context, self.page_bytes[class]);
            }
        }
    }

    /// Takes one of `wanted` pages, and makes a slab for them if none is free.
    fn take(&mut self, class: PageClass, wanted: usize, maker: Maker) -> Result<Option<Place>, outcore_ops::Error> {
        let (bytes, backed) = (self.page_bytes[class], self.backed[class]);
        let tiers = [Tier::Vram, Tier::Ram];
        let free = |arena: &mut Arena| tiers.into_iter().find_map(|tier| arena.take(tier, Account::Context, bytes));
        if let Some(page) = free(&mut self.arena) {
            return Ok(Some(page));
        }
        let growth = wanted.max(backed / 4).max(GROWTH_BYTES / bytes);
        let most = growth.min(self.capacity - backed).min(self.arena.slab_limit() / bytes);
        let sized = tiers.map(|tier| (tier, most.min(self.arena.room(tier) / bytes)));
        let Some((tier, pages)) = sized.into_iter().find(|&(_, pages)| pages > 0) else { return Ok(None) };
        self.arena.grow(tier, pages * bytes, maker)?;
        self.backed[class] += pages;
        Ok(free(&mut self.arena))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use outcore_ops::probe::Random;
    use outcore_ops::{Error, SlabId};

    use super::*;
    use crate::{Budgets, Bytes};

    const PAGE_BYTES: usize = 2048;

    /// A pool whose budgets hold these many pages, in slabs of at most four.
    fn pool(vram: usize, ram: usize, capacity: usize) -> PagePool {
        let [vram, ram, max_allocation] = [vram, ram, 4].map(|pages| Bytes::of(pages * PAGE_BYTES + 300));
        let budgets = Budgets { vram: Some(vram), ram, vram_is_ram: false, max_allocation };
        PagePool::new(Arena::new(budgets), ByClass([PAGE_BYTES]), capacity)
    }

    fn tiers(pool: &PagePool, table: &PageTable) -> Vec<Tier> {
        table.pages()[PageClass::Full].iter().map(|&page| pool.arena.tier(page)).collect()
    }

    #[test]
    fn no_page_is_leaked_or_owned_twice() {
        for seed in 0..100 {
            let mut random = Random(seed);
            let (vram, ram, capacity) = (random.below(20), random.below(20), random.below(40));
            let (mut pool, mut tables) = (pool(vram, ram, capacity), [(); 4].map(|()| PageTable::default()));
            let mut made = [0; 2];
            for _ in 0..200 {
                let held =
                    |tables: &[PageTable]| tables.iter().flat_map(|table| table.0.0.concat()).collect::<Vec<_>>();
                let (before, which, positions) = (held(&tables), random.below(4), random.below(14 * PAGE));
                if random.below(3) == 0 {
                    pool.truncate(&mut tables[which], positions);
                    assert!(tables[which].0[PageClass::Full].len() <= positions.div_ceil(PAGE));
                    continue;
                }
                let more = positions.div_ceil(PAGE).saturating_sub(tables[which].0[PageClass::Full].len());
                let result = pool.extend(&mut tables[which], positions, &mut |_, tier, bytes| {
                    made[tier as usize] += bytes / PAGE_BYTES;
                    Ok(())
                });
                let after = held(&tables);
                assert_eq!(result.is_ok(), before.len() + more <= capacity.min(vram + ram));
                assert!(if result.is_ok() { after.len() == before.len() + more } else { after == before });
                assert_eq!(after.iter().collect::<HashSet<_>>().len(), after.len());
                assert!(made[0] <= vram && made[1] <= ram && (made[1] == 0 || made[0] == vram));
                let charged = pool.arena.accounts().into_iter().filter(|entry| entry.account == Account::Context);
                assert_eq!(charged.map(|entry| entry.bytes).sum::<Bytes>(), Bytes::of(after.len() * PAGE_BYTES));
            }
        }
    }

    #[test]
    fn pages_that_are_refused_vram_come_from_ram_while_its_budget_lasts() {
        let (mut pool, mut table) = (pool(12, 4, 12), PageTable::default());
        let mut maker = |slab, tier, bytes| match tier {
            Tier::Vram if slab != SlabId(0) => Err(Error::OutOfMemory { tier, bytes }),
            _ => Ok(()),
        };
        pool.extend(&mut table, 4 * PAGE, &mut maker).unwrap();
        assert!(!pool.arena.demoted());
        pool.extend(&mut table, 8 * PAGE, &mut maker).unwrap();
        assert!(pool.arena.demoted());
        assert_eq!(tiers(&pool, &table), [[Tier::Vram; 4], [Tier::Ram; 4]].concat());

        let usage = pool.arena.usage();
        assert!(matches!(pool.extend(&mut table, 9 * PAGE, &mut maker), Err(PageError::Refused(_))));
        assert_eq!((pool.arena.usage(), tiers(&pool, &table).len()), (usage, 8));
    }
}
