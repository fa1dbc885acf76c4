//! The residency's driver: blocks are the API's physical allocations, and views are ranges of addresses.

use std::sync::atomic::AtomicU64;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};
use std::{slice, thread};

use outcore_residency::{
    Ability, Binding, Block, CardId, Copier, Driver, Error, PIECE, Residency, Result, Tier, Transfer,
};
use outcore_system::Bytes;

use super::contexts::Visit;
use super::probe::{Findings, Workarounds, probe};
use super::runtime::*;
use super::{Api, Maker, sharing};
use crate::process::{lock, without_signals};

/// Regions are a whole number of these, which each driver's own granularity divides.
pub const GRANULE: Bytes = Bytes::mib(2);
const ON_THE_HOST: u32 = 2;
const ON_A_NUMA_NODE: u32 = 3;
const NUMA_NODE_ATTRIBUTE: u64 = 134;
const CACHE_FETCH_LIMIT: u64 = 5;
const WIDEST_FETCH: u64 = 128;
pub const NON_BLOCKING: u64 = 1;
/// Portable and mapped.
pub const SHARED_HOST_MEMORY: u64 = 3;

/// A view's access has two bits for each device.
pub fn access_of(device: i32, flags: u64) -> u64 {
    (flags & READ_WRITE).checked_shl(2 * device as u32).unwrap_or(0)
}

pub struct Card {
    pub api: &'static Api,
    pub device: i32,
    pub findings: Findings,
    host: Location,
    /// The access to the heap's regions: the card's own, and its peers'.
    pub access: AtomicU64,
    /// Once a chunk is in RAM, the card fetches whole lines, which the link carries faster.
    widened: Once,
    /// A wait for the card that outlasted its patience. The APIs have none with a time limit, so a thread does it.
    draining: Mutex<Option<Receiver<Result<()>>>>,
}

impl Api {
    pub fn card(&'static self, residency: &mut Residency, device: i32) -> Result<(CardId, Arc<Card>)> {
        if let Some(known) = lock(&self.cards).get(&device) {
            return Ok(known.clone());
        }
        let _visit = self.visit_device(device)?;
        // SAFETY: it takes where to put a number, which one, and a device.
        let node =
            || unsafe { self.get::<i32>(&ATTRIBUTE, &[NUMA_NODE_ATTRIBUTE, device as u64]) }.map_or(0, |id| id.max(0));
        let host = match self.maker {
            Maker::Nvidia => Location { kind: ON_A_NUMA_NODE, id: node() },
            Maker::Amd => Location { kind: ON_THE_HOST, id: 0 },
        };
        let access = AtomicU64::new(access_of(device, READ_WRITE));
        let mut card = Card {
            api: self,
            device,
            findings: Findings::plain(Ability::Places),
            host,
            access,
            widened: Once::new(),
            draining: Mutex::default(),
        };
        card.findings = probe(&card);
        let card = Arc::new(card);
        Ok(lock(&self.cards).entry(device).or_insert((residency.attach(card.clone()), card)).clone())
    }

    /// Opens a mapped range to the devices in `access`.
    pub unsafe fn open(&self, address: u64, size: Bytes, access: u64) -> Result<()> {
        let each = |id| Access {
            location: Location { kind: ON_A_DEVICE, id },
            flags: (access >> (2 * id) & READ_WRITE) as u32,
        };
        let all: Vec<Access> = (0..32).map(each).filter(|it| it.flags != 0).collect();
        if all.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's range is mapped.
        unsafe { self.call(&SET_ACCESS, &[address, size.0, pointer(&all[..]), all.len() as u64]) }
    }
}

impl Card {
    /// A recipe is the types of handle that the memory may be exported as.
    pub fn properties(&self, tier: Tier, recipe: u64) -> Properties {
        let (location, recipe) = match tier {
            Tier::Vram => (Location { kind: ON_A_DEVICE, id: self.device }, recipe),
            Tier::Ram => (self.host, 0),
        };
        Properties { kind: PINNED, location, handle_types: recipe as u32, ..Default::default() }
    }

    /// From 7.1 on, HIP makes a block on the current device, whichever its properties name. It unmaps through that
    /// device's queue too. CUDA needs no context for either, and the program may have ended its last.
    pub fn visit_for_blocks(&self) -> Result<Option<Visit<'_>>> {
        (self.api.maker == Maker::Amd).then(|| self.api.visit_device(self.device)).transpose()
    }

    /// Maps a block at addresses of our own, since the program may have none for it.
    pub fn with_mapped(&self, block: Block, job: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let api = self.api;
        let size = block.size.0;
        // SAFETY: the range is ours, and the job has finished with it when it returns.
        unsafe {
            let address = api.get(&RESERVE, &[size, 0, 0, 0])?;
            let result = api.call(&MAP, &[address, size, 0, block.handle, 0]).and_then(|()| {
                let result =
                    api.open(address, block.size, access_of(self.device, READ_WRITE)).and_then(|()| job(address));
                result.and(api.call(&UNMAP, &[address, size]))
            });
            result.and(api.call(&UNRESERVE, &[address, size]))
        }
    }
}

impl Driver for Card {
    fn ability(&self) -> Ability {
        self.findings.ability
    }

    fn takes_chunks(&self) -> bool {
        self.findings.workarounds == Workarounds::default()
    }

    fn free_vram(&self) -> Result<Bytes> {
        let _visit = self.api.visit_device(self.device)?;
        let mut total = 0_u64;
        // SAFETY: it takes where to put two sizes.
        unsafe { self.api.get(&MEMORY_INFO, &[out(&mut total)]) }.map(Bytes)
    }

    /// Waits for every device, since a peer may be reading this one's memory.
    fn drain(&self, patience: Duration) -> Result<()> {
        if let Some(user) = sharing::unseen_user() {
            return Err(Error::UnseenUser(user));
        }
        let api = self.api;
        let deadline = Instant::now() + patience.max(Duration::from_millis(20));
        let mut draining = lock(&self.draining);
        let wait = |answer: &Receiver<_>| {
            let left = deadline.saturating_duration_since(Instant::now());
            Some(answer.recv_timeout(left))
                .filter(|it| !matches!(it, Err(RecvTimeoutError::Timeout)))
                .ok_or(Error::Busy)
        };
        // That one began before the latest work, so its answer does not count.
        draining.as_ref().map(wait).transpose()?;
        let (sender, answer) = mpsc::channel();
        // Once the gate is open again, a wait that starts could spoil a capture.
        let each = move |context| if Instant::now() > deadline { Err(Error::Busy) } else { api.synchronize(context) };
        let work = move || sender.send(api.contexts().into_iter().try_for_each(each)).ok();
        without_signals(|| thread::Builder::new().name("outcore-drain".into()).spawn(work)).map_err(|_| Error::Busy)?;
        let result = wait(draining.insert(answer))?;
        *draining = None;
        result.unwrap_or(Err(Error::Busy))
    }

    fn create(&self, size: Bytes, tier: Tier, recipe: u64) -> Result<Block> {
        if tier == Tier::Ram && self.ability() == Ability::Moves {
            // SAFETY: it takes a limit and its value. This one is only a hint.
            let widen = |_visit| unsafe { self.api.call(&SET_LIMIT, &[CACHE_FETCH_LIMIT, WIDEST_FETCH]) };
            self.widened.call_once(|| drop(self.api.visit_device(self.device).and_then(widen)));
        }
        let _visit = self.visit_for_blocks()?;
        // SAFETY: it takes where to put a handle, a size, the properties and no flags.
        let handle = unsafe { self.api.get(&CREATE, &[size.0, pointer(&self.properties(tier, recipe)), 0]) }?;
        Ok(Block { handle, window: 0, size, tier })
    }

    fn destroy(&self, block: Block) {
        // SAFETY: the handle is ours.
        unsafe { self.api.call(&RELEASE, &[block.handle]) }.ok();
    }

    fn bind(&self, bindings: &[Binding]) -> Result<()> {
        bindings.iter().try_for_each(|&Binding { view, in_view, block, in_block, size }| {
            let address = view.target + in_view.0;
            // SAFETY: the range is reserved, and the driver refuses one that is mapped.
            unsafe {
                self.api.call(&MAP, &[address, size.0, in_block.0, block.handle, 0])?;
                self.api.open(address, size, view.access)
            }
        })
    }

    fn unbind(&self, bindings: &[Binding]) {
        let _visit = self.visit_for_blocks();
        for binding in bindings {
            // SAFETY: no work uses the range, and the driver refuses one that is not mapped.
            unsafe { self.api.call(&UNMAP, &[binding.view.target + binding.in_view.0, binding.size.0]) }.ok();
        }
    }

    fn copier(&self) -> Result<Box<dyn Copier + '_>> {
        let visit = self.api.visit_device(self.device)?;
        // SAFETY: each takes where to put what it makes.
        unsafe {
            let stream = self.api.get(&CREATE_STREAM, &[NON_BLOCKING])?;
            let mut copier = StreamCopier { card: self, stream, staging: 0, _visit: visit };
            copier.staging = self.api.get(&ALLOCATE_HOST, &[PIECE as u64, SHARED_HOST_MEMORY])?;
            Ok(Box::new(copier))
        }
    }
}

struct StreamCopier<'a> {
    card: &'a Card,
    stream: u64,
    staging: u64,
    _visit: Visit<'a>,
}

impl StreamCopier<'_> {
    fn transfer(&self, how: &Function, to: u64, from: u64, size: usize) -> Result<()> {
        // SAFETY: both ranges are mapped, and the copier's until the stream has finished.
        unsafe {
            self.card.api.call(how, &[to, from, size as u64, self.stream])?;
            self.card.api.call(&FINISH_STREAM, &[self.stream])
        }
    }
}

impl Copier for StreamCopier<'_> {
    fn copy(&mut self, Transfer { from, source_offset, to, target_offset, size }: Transfer) -> Result<()> {
        let copy = |source: u64| {
            self.card.with_mapped(to, |target| {
                self.transfer(&ON_DEVICE, target + target_offset.0, source + source_offset.0, size.as_usize())
            })
        };
        self.card.with_mapped(from, copy)
    }

    fn read(&mut self, block: Block, each: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.card.with_mapped(block, |address| {
            block.pieces().try_for_each(|(offset, length)| {
                self.transfer(&TO_HOST, self.staging, address + offset as u64, length)?;
                // SAFETY: the staging memory holds a piece, and is idle.
                each(unsafe { slice::from_raw_parts(self.staging as *const u8, length) })
            })
        })
    }

    fn write(&mut self, block: Block, each: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.card.with_mapped(block, |address| {
            block.pieces().try_for_each(|(offset, length)| {
                // SAFETY: as in `read`.
                each(unsafe { slice::from_raw_parts_mut(self.staging as *mut u8, length) })?;
                self.transfer(&TO_DEVICE, address + offset as u64, self.staging, length)
            })
        })
    }
}

impl Drop for StreamCopier<'_> {
    fn drop(&mut self) {
        // SAFETY: both are the copier's own, and idle.
        unsafe {
            self.card.api.call(&DESTROY_STREAM, &[self.stream]).ok();
            (self.staging != 0).then(|| self.card.api.call(&FREE_HOST, &[self.staging]));
        }
    }
}
