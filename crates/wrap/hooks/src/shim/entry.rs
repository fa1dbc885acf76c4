//! How a program's call reaches a handler: by a linked symbol, by `dlsym`, or by the API's own lookup.
//!
//! Every argument of these functions is a word in a register or on the stack, so one stub serves all of them. That, and
//! the stand-in for `dlsym`, are all that is particular to x86-64.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use outcore_residency::{Error, Program, Result, note};

use super::{Api, CUDA, HIP, NOT_INITIALIZED, OUT_OF_MEMORY, SUCCESS, Status, UNKNOWN, contexts, sharing};
use crate::process;

/// No function that is hooked has more.
const ARGUMENTS: usize = 16;
const PER_THREAD_STREAM: u64 = 2;

thread_local! {
    /// A driver that calls its own exports gets the real ones.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Calls a function of a driver. Arguments past its own are ignored, as in any C call on this platform.
pub unsafe fn invoke(function: usize, arguments: &[u64]) -> Status {
    type W = u64;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> Status;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] =
        std::array::from_fn(|at| arguments.get(at).map_or(0, |&it| it));
    let was_inside = IS_INSIDE.replace(true);
    // SAFETY: the caller's arguments suit the function.
    let status = unsafe { transmute::<usize, Function>(function)(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p) };
    IS_INSIDE.set(was_inside);
    status
}

/// A function of a driver, which is looked up once the program has loaded that.
pub struct Symbol {
    /// The function's name, which ends with a zero.
    name: &'static str,
    address: AtomicUsize,
    unknown: OnceLock<Option<usize>>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0), unknown: OnceLock::new() }
    }

    pub fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    /// The function in a library of the API that has another name, and so perhaps other layouts.
    fn of_unknown_version(&self, api: &Api) -> Option<usize> {
        *self.unknown.get_or_init(|| {
            let stem = api.libraries[0].to_str().ok()?.split('.').next()?;
            let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
            let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
            let is_it = |path: &&str| path.rsplit('/').next().is_some_and(|name| name.starts_with(stem));
            let open =
                |path: &str| Some((symbol_in(&CString::new(path).ok()?, self.name.as_ptr().cast())?, path.to_owned()));
            let (address, path) = paths.filter(is_it).find_map(open)?;
            note(format_args!("{path} is of a version that wrap does not know, so the program runs without budgets"));
            Some(address)
        })
    }

    pub fn address(&self, api: &Api) -> Option<usize> {
        if self.address.load(Relaxed) == 0 {
            self.address.store(api.find(self.name.as_ptr().cast())?, Relaxed);
        }
        Some(self.address.load(Relaxed))
    }
}

/// The library is never loaded for the program, and never unloaded after it was used.
fn symbol_in(library: &CStr, name: *const c_char) -> Option<usize> {
    // SAFETY: both names end with a zero.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!library.is_null()).then(|| real_dlsym()(library, name).addr()).filter(|&found| found != 0)
    }
}

impl Api {
    fn find(&self, name: *const c_char) -> Option<usize> {
        self.libraries.iter().find_map(|library| symbol_in(library, name))
    }
}

pub type Handler = unsafe fn(&Call, &'static Program) -> Result<Status>;

pub struct Entry {
    pub api: &'static Api,
    pub symbol: Symbol,
    pub handler: Handler,
}

/// A program's call.
#[derive(Clone, Copy)]
pub struct Call {
    pub api: &'static Api,
    pub name: &'static str,
    pub arguments: [u64; ARGUMENTS],
    real: usize,
}

impl Call {
    pub unsafe fn forward(&self) -> Status {
        // SAFETY: these are the program's own arguments, or the handler's valid ones.
        unsafe { invoke(self.real, &self.arguments) }
    }

    pub fn with(mut self, index: usize, argument: u64) -> Self {
        self.arguments[index] = argument;
        self
    }

    /// What a pointer among the arguments points to.
    pub unsafe fn at<'a, T>(&self, index: usize) -> Option<&'a mut T> {
        // SAFETY: the caller knows its type.
        unsafe { (self.arguments[index] as *mut T).as_mut() }
    }

    pub unsafe fn array<'a, T>(&self, index: usize, count: u64) -> &'a [T] {
        if self.arguments[index] == 0 {
            &[]
        } else {
            // SAFETY: the caller knows its type and length.
            unsafe { std::slice::from_raw_parts(self.arguments[index] as *const T, count as usize) }
        }
    }

    /// A stream, as functions without a default stream for each thread name it.
    pub fn stream(&self, index: usize) -> u64 {
        let is_per_thread = self.name.ends_with("_ptsz") || self.name.ends_with("_spt");
        if self.arguments[index] == 0 && is_per_thread { PER_THREAD_STREAM } else { self.arguments[index] }
    }

    /// A key that tells apart the streams of threads, which have one handle.
    pub fn stream_key(&self, index: usize) -> (u64, usize) {
        let stream = self.stream(index);
        (stream, if stream == PER_THREAD_STREAM { IS_INSIDE.with(|it| ptr::from_ref(it).addr()) } else { 0 })
    }
}

unsafe extern "C" fn dispatch(entry: &Entry, registers: &[u64; 6], stack: *const u64) -> Status {
    // SAFETY: the stub has saved the registers. Words past the call's own are of its callers' frames, and are not used.
    unsafe {
        let arguments =
            std::array::from_fn(|at| if at < 6 { registers[at] } else { stack.add(at - 6).read_volatile() });
        let Some(real) = entry.symbol.unknown.get().is_none().then(|| entry.symbol.address(entry.api)).flatten() else {
            return entry.symbol.of_unknown_version(entry.api).map_or(NOT_INITIALIZED, |it| invoke(it, &arguments));
        };
        let call = Call { api: entry.api, name: entry.symbol.name(), arguments, real };
        let Some(program) = (!IS_INSIDE.get()).then(process::program).flatten() else { return call.forward() };
        if entry.api.owner.get().is_some_and(|&owner| owner != ptr::from_ref(program).addr()) {
            // CUDA refuses all but a lookup in such a child.
            let status = call.forward();
            if status == SUCCESS && !call.name.contains("GetProcAddress") {
                note("a process was forked after its parent had used the GPU, and runs without budgets");
            }
            return status;
        }
        match (entry.handler)(&call, program) {
            Ok(status) | Err(Error::Driver { code: status, .. }) => status,
            Err(Error::NoRoom(_)) => OUT_OF_MEMORY,
            Err(error) => {
                note(error);
                UNKNOWN
            }
        }
    }
}

/// Each stub jumps here with its entry in `r10`.
#[unsafe(naked)]
pub unsafe extern "C" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 56",
        ".cfi_adjust_cfa_offset 56",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "mov rdi, r10",
        "mov rsi, rsp",
        "lea rdx, [rsp + 64]",
        "call {dispatch}",
        "add rsp, 56",
        ".cfi_adjust_cfa_offset -56",
        "ret",
        ".cfi_endproc",
        dispatch = sym dispatch,
    )
}

macro_rules! exports {
    ($api:path; $($handler:path => $($name:ident)+;)*) => {$($(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name() {
            std::arch::naked_asm!("lea r10, [rip + {}]", "jmp {}", sym $name::ENTRY, sym super::entry::enter)
        }

        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            pub static ENTRY: Entry = Entry { api: &$api, symbol: Symbol::new(concat!(stringify!($name), "\0")), handler: $handler };
        }
    )+)*};
}
pub(super) use exports;

/// Stubs for functions that give a card work, and are newer than the lists.
const SPARES: usize = 64;
const SPARE_BYTES: usize = 16;
/// How the names of such functions go on, after the API's prefix.
const WORK: [&str; 6] = ["Launch", "GraphLaunch", "Memcpy", "Memset", "StreamWrite", "StreamWaitValue"];

static SPARE_ENTRIES: [[Entry; SPARES]; 2] = [[const { spare(&CUDA) }; SPARES], [const { spare(&HIP) }; SPARES]];

const fn spare(api: &'static Api) -> Entry {
    Entry { api, symbol: Symbol::new("\0"), handler: contexts::work }
}

#[unsafe(naked)]
unsafe extern "C" fn spare_stubs() {
    naked_asm!(
        ".set .Lspare, 0",
        ".rept {count}",
        "2: lea r10, [rip + {entries} + .Lspare]",
        // A jump of five bytes, however near its target.
        ".byte 0xe9",
        ".long {enter} - . - 4",
        ".fill {bytes} - 12, 1, 0xcc",
        ".set .Lspare, .Lspare + {size}",
        ".endr",
        count = const 2 * SPARES,
        bytes = const SPARE_BYTES,
        size = const size_of::<Entry>(),
        entries = sym SPARE_ENTRIES,
        enter = sym enter,
    )
}

/// The API that a name is of, and the rest of the name.
fn api_of(name: &CStr) -> Option<(usize, &str)> {
    let name = name.to_str().ok()?;
    let prefixes = [(0, "cu"), (1, "hip"), (1, "_Z24hip")];
    let (api, rest) = prefixes.into_iter().find_map(|(api, prefix)| Some((api, name.strip_prefix(prefix)?)))?;
    rest.starts_with(char::is_uppercase).then_some((api, rest))
}

unsafe fn about(address: usize) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: it fills the structure when it succeeds.
    unsafe { (libc::dladdr(address as _, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

/// What a program gets in place of a driver's function `real`, which it looked up by `name`.
unsafe fn substitute(name: &CStr, real: usize) -> usize {
    let Some((api, rest)) = api_of(name).filter(|_| real != 0) else { return real };
    // SAFETY: the names are the caller's and the loader's.
    unsafe {
        let own = about(substitute as *const () as usize).expect("this library is loaded");
        // A search from the program's own handle finds the stubs, with or without a driver.
        if about(real).is_some_and(|it| it.dli_fbase == own.dli_fbase) {
            return [&CUDA, &HIP][api]
                .find(name.as_ptr())
                .map_or_else(|| no_driver(ptr::null_mut(), name.as_ptr()).addr(), |_| real);
        }
        // A lookup by version gives another export than its name says.
        let exported = about(real).filter(|it| it.dli_saddr.addr() == real).map(|it| it.dli_sname);
        let library = libc::dlopen(own.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        for name in exported.into_iter().chain([name.as_ptr()]) {
            let stub = real_dlsym()(library, name).addr();
            if stub != 0 && [&CUDA, &HIP][api].find(name) == Some(real) {
                return stub;
            }
        }
        // The lookups that failed are not the program's.
        libc::dlerror();
        if !WORK.iter().any(|start| rest.starts_with(start)) {
            return real;
        }
        let takes =
            |entry: &Entry| entry.symbol.address.compare_exchange(0, real, Relaxed, Relaxed).unwrap_or_else(|old| old);
        let index = SPARE_ENTRIES[api].iter().position(|entry| [0, real].contains(&takes(entry)));
        let index = index.expect("a driver has fewer new functions than there are spare stubs");
        spare_stubs as *const () as usize + (api * SPARES + index) * SPARE_BYTES
    }
}

/// The API's own lookup, which is all that a static CUDA runtime uses.
pub unsafe fn look_up(call: &Call, _: &'static Program) -> Result<Status> {
    // SAFETY: it takes a name, and where to put the function.
    unsafe {
        let status = call.forward();
        if let Some(found) = call.at::<usize>(1).filter(|_| status == SUCCESS) {
            *found = substitute(CStr::from_ptr(call.arguments[0] as _), *found);
        }
        Ok(status)
    }
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The standard library calls `dlsym` too, so this uses nothing of it.
fn real_dlsym() -> Dlsym {
    static REAL: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: every glibc for x86-64 has the function under this version.
    unsafe {
        if REAL.load(Relaxed) == 0 {
            REAL.store(libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()).addr(), Relaxed);
        }
        transmute::<usize, Dlsym>(REAL.load(Relaxed))
    }
}

unsafe extern "C" fn hooked_dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the arguments of `dlsym`.
    unsafe { substitute(CStr::from_ptr(name), real_dlsym()(library, name).addr()) as _ }
}

/// A search of all libraries would find the stubs, and a program would take them for a driver.
unsafe extern "C" fn no_driver(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: as above.
    unsafe { real_dlsym()(libc::RTLD_NEXT, name) }
}

unsafe extern "C" fn choose_dlsym(library: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: as above.
    let text = unsafe { CStr::from_ptr(name) };
    if IS_INSIDE.get() {
        return real_dlsym();
    }
    sharing::wake_for_engine(text);
    let Some((api, _)) = api_of(text) else { return real_dlsym() };
    match library {
        libc::RTLD_DEFAULT if [&CUDA, &HIP][api].find(name).is_none() => no_driver,
        libc::RTLD_DEFAULT | libc::RTLD_NEXT => real_dlsym(),
        _ => hooked_dlsym,
    }
}

/// This hook jumps to the function that it chooses, since the real one searches from its caller's library on.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!("push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax", sym choose_dlsym)
}
