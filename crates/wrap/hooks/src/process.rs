//! The process's one [`Program`], which starts when a hook first needs it.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use outcore_residency::{Program, Settings, note};

static PROGRAM: AtomicPtr<Program> = AtomicPtr::new(ptr::null_mut());

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic in a hook ends the process")
}

/// None if a program has kept the library in its environment and dropped the rest. The hooks then pass all through.
pub fn settings() -> Option<&'static Settings> {
    static SETTINGS: OnceLock<Option<Settings>> = OnceLock::new();
    let settings = SETTINGS.get_or_init(Settings::inherited).as_ref();
    if settings.is_none() {
        note("a program has lost the OUTCORE_WRAPPED variables, and runs without budgets");
    }
    settings
}

pub fn started() -> Option<&'static Program> {
    // SAFETY: it is null, or from a `&'static`.
    unsafe { PROGRAM.load(Ordering::Acquire).as_ref() }
}

pub fn program() -> Option<&'static Program> {
    static FAILED: Mutex<bool> = Mutex::new(false);
    started().or_else(|| {
        let settings = settings()?;
        let mut failed = lock(&FAILED);
        if started().is_none() && !*failed {
            *failed =
                start(settings).inspect_err(|error| note(format_args!("{error}\n  it runs without budgets"))).is_err();
        }
        started()
    })
}

fn start(settings: &Settings) -> Result<(), String> {
    extern "C" fn end() {
        started().into_iter().for_each(Program::end);
    }
    /// A child has none of the threads, so it starts a program of its own.
    extern "C" fn forget() {
        PROGRAM.store(ptr::null_mut(), Ordering::Release);
    }
    let program = without_signals(|| Program::start(settings.clone()));
    let program =
        program.map_err(|error| format!("cannot keep a record in {}: {error}", settings.records.display()))?;
    PROGRAM.store(ptr::from_ref(program).cast_mut(), Ordering::Release);
    // SAFETY: both are functions of a library that is never unloaded. The driver is loaded by now, so `end` runs before
    // the handlers that it has registered.
    unsafe {
        libc::atexit(end);
        libc::pthread_atfork(None, None, Some(forget));
    }
    Ok(())
}

/// Threads that `spawn` starts leave all signals to the program's own.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let mut all = MaybeUninit::uninit();
    let mut old = MaybeUninit::uninit();
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut());
        result
    }
}
