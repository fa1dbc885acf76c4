//! What all models in a process share: the devices, the ledger of memory, the thread pools and the disk cache.

mod budgets;
mod buffers;
pub(crate) mod calibration;
mod cards;
mod device;
mod io_pool;
mod ledger;
pub(crate) mod machine_profile;
pub(crate) mod model_check;
pub(crate) mod self_check;
mod slabs;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use outcore_cpu::{BYTES_A_THREAD, Cpu};
use outcore_memory::{Account, Bytes, Usage};
use outcore_ops::{Backend, MemoryId, Tier};
use outcore_system::HeapTrimmer;

pub(crate) use self::budgets::DeviceBudgets;
pub(crate) use self::buffers::Buffers;
use self::cards::Cards;
use self::device::Found;
pub(crate) use self::device::{DRIVER_BYTES, ModelDevice};
pub(crate) use self::io_pool::{IoPool, Ticket};
use self::ledger::Ledger;
pub(crate) use self::ledger::{Lease, Offer, Share, Shortage};
pub(crate) use self::slabs::OwnedSlabs;
use crate::disk_cache::DiskCache;
use crate::error::Error;
use crate::notice::Notice;
use crate::options::{Options, RequestRam};

/// An allowance for code, stacks and headers. It is no reading, so that a budget which `plan` accepts in one process is
/// accepted in the next. A test holds the allowances against the system's figure.
const PROCESS_BYTES: Bytes = Bytes::mib(20);
/// More threads than this only wait for the disk and for PCIe.
const MOST_READERS: usize = 16;
/// So many reads at once keep a disk busy, however few cores there are.
pub(crate) const DISK_QUEUE: usize = 8;
/// Beside those that help a caller: one reads weights ahead of a step, and one writes to the disk cache.
const BACKGROUND_THREADS: usize = 2;
/// Weights are read in pieces of at most this size.
pub(crate) const PIECE_BYTES: usize = 2 << 20;

/// A piece of weights as its file stores it, and as kernels read it.
#[derive(Default)]
pub(crate) struct PieceBuffers {
    pub stored: Vec<u8>,
    pub repacked: Vec<u8>,
}

/// The machine, as any number of models share it under one set of budgets. Clones are the same runtime.
///
/// [`crate::Setup::new`] makes one for a single model, and [`crate::Setup::with_runtime`] adds a model to one.
#[derive(Clone)]
pub struct Runtime(Arc<Machine>);

struct Machine {
    options: Options,
    /// It has the pool of threads that compute.
    cpu: Cpu,
    cpu_budgets: DeviceBudgets,
    found: Found,
    cards: Cards,
    ledger: Ledger,
    planning: Mutex<()>,
    io_pool: IoPool,
    piece_buffers: Arc<Buffers<PieceBuffers>>,
    disk_cache: Option<DiskCache>,
    notices: Mutex<Vec<Notice>>,
    /// It is dropped last.
    _trimmer: HeapTrimmer,
}

impl Runtime {
    /// Opens the device, and settles the budgets. Of the options it uses `device`, `other_cards`, `vram`, `headroom`,
    /// `ram`, `disk`, `cache_dir`, `threads`, `isa`, `gpu_features`, `max_allocation` and `max_pinned`. `Portable`
    /// numerics hold for all its models.
    pub fn new(options: &Options) -> Result<Self, Error> {
        options.check()?;
        if options.request_ram == RequestRam::Ample || outcore_system::address_room().is_some() {
            outcore_system::share_one_heap();
        }
        let mut notices = Vec::new();
        let found = Found::open(options, &mut notices)?;
        // Beside a GPU, the threads start only once a plan gives the CPU a share.
        let cpu = Cpu::new(options.isa(), if found.gpu().is_some() { 1 } else { options.threads() })?;
        let cpu_notices = if found.gpu().is_some() { &mut Vec::new() } else { &mut notices };
        let cpu_budgets = DeviceBudgets::now(options, None, cpu_notices)?;
        let disk_cache = options.cache_dir.as_deref().map(|folder| DiskCache::new(folder, options.disk, &mut notices));

        let by_memory = BTreeMap::from([(MemoryId::Pageable, cpu_budgets.ram), (MemoryId::Pinned, cpu_budgets.pinned)]);
        let readers = options.threads().min(MOST_READERS);
        let allowances = vec![
            (Account::Process, PROCESS_BYTES + Bytes::of(options.threads() * BYTES_A_THREAD)),
            (Account::Driver, found.driver_bytes()),
            // Each reader has its two buffers, and the one that direct reads go through.
            (Account::Loader, Bytes::of(readers * 3 * PIECE_BYTES)),
        ];
        let ledger = Ledger::new(by_memory, allowances);
        let io_pool = IoPool::new(options.threads().max(DISK_QUEUE) - 1 + BACKGROUND_THREADS);
        let cards = Cards::new(options, &ledger, &io_pool);
        found.gpu().map_or(Ok(()), |gpu| cards.add(gpu, options.vram, &mut notices))?;
        Ok(Self(Arc::new(Machine {
            options: options.clone(),
            cpu,
            cpu_budgets,
            found,
            cards,
            ledger,
            planning: Mutex::new(()),
            io_pool,
            piece_buffers: Arc::new(Buffers::new(readers)),
            disk_cache,
            notices: Mutex::new(notices),
            _trimmer: HeapTrimmer,
        })))
    }

    /// What all its models may use together, with the process itself. VRAM is the first card's, here and below.
    pub fn budgets(&self) -> Usage {
        let vram = self.vram_memory().and_then(|memory| self.0.ledger.budget(memory)).unwrap_or_default();
        Usage { vram, ram: self.0.cpu_budgets.ram, disk: self.disk_cache().map_or(Bytes::ZERO, |cache| cache.budget) }
    }

    /// How much of the budgets is spoken for: what the models' plans may come to use, and what the disk cache holds.
    pub fn reserved(&self) -> Usage {
        let Share { vram, ram, .. } = self.0.ledger.held(self.vram_memory());
        Usage { vram, ram, disk: self.disk_cache().map_or(Bytes::ZERO, DiskCache::bytes) }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// What opening the runtime had to tell. Its first model passes them on.
    pub(crate) fn take_notices(&self) -> Vec<Notice> {
        std::mem::take(&mut self.0.notices.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The GPU if there is one, with the kernels that a model's options allow, and otherwise the CPU.
    pub(crate) fn device_for(&self, options: &Options) -> ModelDevice {
        match self.0.found.gpu() {
            Some(gpu) => ModelDevice::gpu(gpu.with_features(options.allowed_features())),
            None => ModelDevice::cpu(self.cpu()),
        }
    }

    pub(crate) fn cpu(&self) -> &Cpu {
        &self.0.cpu
    }

    pub(crate) fn cards(&self) -> &Cards {
        &self.0.cards
    }

    pub(crate) fn budgets_of(&self, device: &ModelDevice) -> DeviceBudgets {
        device.gpu.as_ref().map_or(self.0.cpu_budgets, |gpu| self.0.cards.budgets_of(gpu))
    }

    pub(crate) fn lease(&self, device: &ModelDevice, limit: Share) -> Lease {
        self.0.ledger.lease(device.backend.memories(), limit)
    }

    /// Is held while a model takes or gives back memory for a while only, so that no other model plans round that. A step of
    /// a model that is awake never takes it, since it can plan within what its lease holds.
    pub(crate) fn planning(&self) -> MutexGuard<'_, ()> {
        self.0.planning.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn io_pool(&self) -> &IoPool {
        &self.0.io_pool
    }

    pub(crate) fn piece_buffers(&self) -> &Arc<Buffers<PieceBuffers>> {
        &self.0.piece_buffers
    }

    pub(crate) fn disk_cache(&self) -> Option<&DiskCache> {
        self.0.disk_cache.as_ref()
    }

    fn vram_memory(&self) -> Option<MemoryId> {
        self.0.found.gpu().map(|gpu| gpu.memories().of(Tier::Vram))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.io_pool.stop();
    }
}
