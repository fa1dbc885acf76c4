//! The shims for CUDA's driver and HIP's runtime, whose memory functions differ in little but their names.
//!
//! An allocation is a reserved range of addresses, behind which the virtual memory functions map chunks. `cuda` and `hip`
//! list the functions that the library exports, each with its handler. `entry` leads a program's call there, however the
//! program found the function.
//!
//! # Safety
//!
//! A handler has the contract of the functions that it is listed for, and reads their arguments by position.

mod card;
mod contexts;
mod cuda;
mod entry;
mod handles;
mod heap;
mod hip;
mod pools;
mod probe;
mod queries;
mod runtime;
mod sharing;
mod teardown;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use outcore_residency::CardId;

/// The two APIs give these the same numbers.
type Status = i32;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const NOT_SUPPORTED: Status = 801;
const UNKNOWN: Status = 999;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Maker {
    Nvidia,
    Amd,
}

/// An API's locks are taken after the residency's, and never under a call guard.
struct Api {
    maker: Maker,
    /// The libraries whose layouts the shim knows.
    libraries: &'static [&'static CStr],
    /// The address of the program that first used a context, whose residency the tables below refer to. A child that is
    /// forked before then finds them empty, and may use them.
    owner: OnceLock<usize>,
    /// The one lock that is taken under a call guard. No call to the driver is made while it is held.
    contexts: RwLock<contexts::Contexts>,
    captures: Mutex<Vec<contexts::Capture>>,
    cards: Mutex<BTreeMap<i32, (CardId, Arc<card::Card>)>>,
    heap: Mutex<heap::Heap>,
    pools: Mutex<pools::Pools>,
    handles: Mutex<handles::Handles>,
}

static CUDA: Api = Api::new(Maker::Nvidia, &[c"libcuda.so.1"]);
static HIP: Api = Api::new(Maker::Amd, &[c"libamdhip64.so.7", c"libamdhip64.so.6"]);

impl Api {
    const fn new(maker: Maker, libraries: &'static [&'static CStr]) -> Self {
        Self {
            maker,
            libraries,
            owner: OnceLock::new(),
            contexts: RwLock::new(contexts::Contexts::new()),
            captures: Mutex::new(Vec::new()),
            cards: Mutex::new(BTreeMap::new()),
            heap: Mutex::new(heap::Heap::new()),
            pools: Mutex::new(pools::Pools::new()),
            handles: Mutex::new(handles::Handles::new()),
        }
    }
}
