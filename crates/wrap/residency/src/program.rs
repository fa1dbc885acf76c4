//! A wrapped process: the residency that its hooks share, and the two threads that act on it meanwhile.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{process, thread};

use outcore_system::Bytes;
use outcore_wrap::{ControlRequest, Member, RecordFolder};

use crate::gate::CallGate;
use crate::residency::Machine;
use crate::{CallGuard, Error, Residency, Result, Settings, Usage};

const TICK: Duration = Duration::from_millis(100);
/// How long a pause that nobody asked for holds up new calls, while it waits for the card.
const PATIENCE: Duration = Duration::from_secs(2);
/// The wait after such a pause has failed, which doubles up to a limit.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// How long a request waits for a capture or for work to end.
const REQUEST_PATIENCE: Duration = Duration::from_secs(20);
/// A program's call tries so often to wake it, before it takes a driver's or a disk's error as its own.
const WAKE_TRIES: usize = 5;

/// Tells the user on the program's stderr, once for each text.
pub fn note(text: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("outcore wrap: {text}\n");
    if SAID.lock().is_ok_and(|mut said| said.insert(line.clone())) {
        io::stderr().write_all(line.as_bytes()).ok();
    }
}

struct RealMachine {
    member: Member,
    floor: Bytes,
}

impl Machine for RealMachine {
    fn publish(&self, asleep: bool, cap: Bytes, usage: Usage) {
        self.member.publish(asleep, cap, usage);
    }

    fn family(&self) -> Usage {
        self.member.family()
    }

    fn spare_ram(&self) -> Bytes {
        outcore_system::ram().map_or(Bytes::ZERO, |ram| ram.available.saturating_sub(self.floor))
    }
}

pub struct Program {
    pub settings: Settings,
    gate: Arc<CallGate>,
    residency: Mutex<Residency>,
    /// The threads that want the residency, to which background work gives way.
    waiting: AtomicUsize,
    ended: AtomicBool,
    folder: RecordFolder,
}

impl Program {
    /// Starts the program's two threads, which inherit the caller's signal mask.
    pub fn start(settings: Settings) -> io::Result<&'static Self> {
        let folder = RecordFolder::open(&settings.records)?;
        let gate = Arc::new(CallGate::default());
        let machine = RealMachine { member: Member::join(&settings)?, floor: settings.floor };
        let listener = outcore_wrap::listen(&folder)?;
        let cap = folder.cap(settings.family).unwrap_or(settings.vram);
        let residency = Mutex::new(Residency::new(settings.clone(), cap, Box::new(machine), gate.clone()));
        let waiting = AtomicUsize::new(0);
        let ended = AtomicBool::new(false);
        let program: &Self = Box::leak(Box::new(Self { settings, gate, residency, waiting, ended, folder }));
        let thread = |name: &str| thread::Builder::new().name(name.into());
        thread("outcore-control").spawn(move || outcore_wrap::serve(&listener, |request| program.handle(request)))?;
        thread("outcore-steward").spawn(|| program.run_background())?;
        Ok(program)
    }

    /// Comes before the drivers are torn down at exit. The program's own calls still work.
    pub fn end(&self) {
        self.ended.store(true, Relaxed);
        // The exit may come from a signal's handler, on a thread that has the lock.
        let deadline = Instant::now() + REQUEST_PATIENCE;
        while self.residency.try_lock().is_err() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        self.folder.remove(process::id());
    }

    /// Admits a call that gives the card work, and wakes the program for it.
    pub fn enter(&self) -> Result<CallGuard<'_>> {
        match self.gate.enter() {
            Some(guard) => Ok(guard),
            None => self.awake().map(|_residency| self.gate.enter().expect("only the lock's holder closes the gate")),
        }
    }

    /// Whether a stream is being captured, so that nothing may wait for the card.
    pub fn is_capturing(&self) -> bool {
        self.gate.is_capturing()
    }

    /// Locks the residency for a call that needs no wake, such as a free.
    pub fn lock(&self) -> MutexGuard<'_, Residency> {
        self.waiting.fetch_add(1, Relaxed);
        let residency = self.residency.lock().expect("no holder panics");
        self.waiting.fetch_sub(1, Relaxed);
        residency
    }

    /// Wakes the program and locks its residency. Waits for as long as there is no room to wake in.
    pub fn awake(&self) -> Result<MutexGuard<'_, Residency>> {
        let mut tries = 1..WAKE_TRIES;
        loop {
            let mut residency = self.lock();
            self.gate.touch();
            match residency.wake() {
                Ok(()) => return Ok(residency),
                Err(error @ Error::NoRoom(_)) => note(format_args!("the program waits to wake, since {error}")),
                Err(Error::Driver { .. } | Error::Disk(_)) if tries.next().is_some() => {}
                Err(error) => return Err(error),
            }
            drop(residency);
            thread::sleep(FIRST_RETRY);
        }
    }

    fn handle(&self, request: ControlRequest) -> Result<()> {
        let deadline = Instant::now() + REQUEST_PATIENCE;
        loop {
            let mut residency = self.lock();
            let result = match request {
                _ if self.ended.load(Relaxed) => Ok(()),
                ControlRequest::Sleep => residency.sleep(PATIENCE),
                ControlRequest::Wake => residency.wake().inspect(|()| self.gate.touch()),
                ControlRequest::Cap(size) => residency.set_cap(size, PATIENCE),
            };
            if !matches!(result, Err(Error::Busy)) || Instant::now() > deadline {
                return result;
            }
            drop(residency);
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn run_background(&self) {
        let mut last_use = Instant::now();
        let mut wait = TICK;
        let mut retry = FIRST_RETRY;
        loop {
            thread::sleep(if self.waiting.load(Relaxed) > 0 { TICK.max(wait) } else { wait });
            let mut residency = self.residency.lock().expect("no holder panics");
            if self.ended.load(Relaxed) {
                return;
            }
            if self.gate.was_used() || self.is_capturing() {
                last_use = Instant::now();
            }
            wait = TICK;
            let result = if residency.is_asleep() {
                wait = if residency.tidy() { Duration::ZERO } else { 10 * TICK };
                continue;
            } else if self.is_capturing() {
                continue;
            } else if self.settings.idle_sleep.is_some_and(|idle| last_use.elapsed() >= idle) {
                // A card that is still at work is not idle.
                last_use = Instant::now();
                residency.sleep(TICK).map_err(|error| ("sleep", error))
            } else {
                residency.balance(PATIENCE).map_err(|error| ("move memory", error))
            };
            match result {
                Ok(()) => retry = FIRST_RETRY,
                Err((action, error)) => {
                    if !matches!(error, Error::Busy | Error::NoRoom(_)) {
                        note(format_args!("cannot {action}: {error}"));
                    }
                    wait = retry;
                    retry = LONGEST_RETRY.min(2 * retry);
                }
            }
        }
    }
}
