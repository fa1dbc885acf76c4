//! Threads that claim numbered tasks. A round ends when its tasks do, so it never waits for a sleeping thread.
//!
//! Each thread starts on a share of consecutive tasks, which keeps its reads in one stream, and then helps the others.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, mem};

/// Long enough to bridge the gaps within and between steps, and short enough to leave a busy machine to others.
const SPIN: Duration = Duration::from_micros(300);

type Work<'a, T> = dyn Fn(usize, &mut T) + Sync + 'a;

/// Piece `index` of `0..total`, cut into pieces of `size`.
pub fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// Each thread, the caller included, has a `T` of its own.
pub struct Pool<T: 'static> {
    shared: Arc<Shared<T>>,
    workers: Vec<JoinHandle<()>>,
    own: T,
}

struct Shared<T: 'static> {
    /// The round's work and its number of tasks.
    round: UnsafeCell<(&'static Work<'static, T>, usize)>,
    /// The tasks left in each thread's share. Threads that come late take it below zero.
    unclaimed: Vec<Line<AtomicIsize>>,
    rounds: Line<AtomicUsize>,
    unfinished: Line<AtomicUsize>,
    started: Line<Signal>,
    finished: Signal,
    stop: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `round` is written only between rounds, and read only by a thread that holds an unfinished task.
unsafe impl<T> Sync for Shared<T> {}

/// Keeps a busy word off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

impl<T: Default> Pool<T> {
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            round: UnsafeCell::new((&|_, _| (), 0)),
            unclaimed: (0..threads).map(|_| Line::default()).collect(),
            rounds: Line::default(),
            unfinished: Line::default(),
            started: Line::default(),
            finished: Signal::default(),
            stop: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), own: T::default() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("outcore-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs tasks `0..tasks`. If one panics, so does this, after the others have ended.
    pub fn run(&mut self, tasks: usize, work: &Work<T>) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(task, &mut self.own));
        }
        let shared = &*self.shared;
        // SAFETY: no task is unfinished now, and none is when this returns, so `work` outlives its last use.
        unsafe { *shared.round.get() = (mem::transmute::<&Work<T>, &'static Work<'static, T>>(work), tasks) };
        shared.unfinished.0.store(tasks, SeqCst);
        for (thread, unclaimed) in shared.unclaimed.iter().enumerate() {
            unclaimed.0.store(shared.share(thread, tasks).len() as isize, Release);
        }
        shared.rounds.0.fetch_add(1, SeqCst);
        shared.started.0.raise();
        shared.claim(0, &mut self.own);
        shared.finished.wait(|| shared.unfinished.0.load(SeqCst) == 0);
        let payload = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = payload {
            panic::resume_unwind(payload);
        }
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.shared.started.0.raise();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl<T: Default> Shared<T> {
    fn serve(&self, thread: usize) {
        let mut own = T::default();
        while !self.stop.load(SeqCst) {
            let seen = self.rounds.0.load(SeqCst);
            self.claim(thread, &mut own);
            self.started.0.wait(|| self.rounds.0.load(SeqCst) != seen || self.stop.load(SeqCst));
        }
    }

    fn share(&self, thread: usize, tasks: usize) -> Range<usize> {
        (thread * tasks).div_ceil(self.unclaimed.len())..((thread + 1) * tasks).div_ceil(self.unclaimed.len())
    }

    fn claim(&self, thread: usize, own: &mut T) {
        for owner in (thread..self.unclaimed.len()).chain(0..thread) {
            let mut done = 0;
            let unclaimed = &self.unclaimed[owner].0;
            while unclaimed.load(SeqCst) > 0
                && let left @ 1.. = unclaimed.fetch_sub(1, SeqCst)
            {
                // SAFETY: this thread holds an unfinished task, so the round cannot end.
                let (work, tasks) = unsafe { *self.round.get() };
                let task = self.share(owner, tasks).end - left as usize;
                if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| work(task, own))) {
                    self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
                }
                done += 1;
            }
            // The round can end while this thread is still looking through the others' shares.
            if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
                self.finished.raise();
            }
        }
    }
}

/// A wait that spins and then sleeps. Raising it costs one load while nobody sleeps.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            for _ in 0..64 {
                if ready() {
                    return;
                }
                hint::spin_loop();
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.wake.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Comes after the store that makes the waiters ready.
    fn raise(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::<()>::new(4).unwrap();
        for round in 0..2000 {
            let counts: Vec<AtomicUsize> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(counts.len(), &|task, ()| _ = counts[task].fetch_add(1, SeqCst));
            assert!(counts.iter().all(|count| count.load(SeqCst) == 1));
        }
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_and_sleepers_wake() {
        let mut pool = Pool::<()>::new(3).unwrap();
        let caller = thread::current().id();
        let all = Barrier::new(3);
        for _ in 0..2 {
            while pool.shared.started.0.sleepers.load(SeqCst) < 2 {
                thread::yield_now();
            }
            let work = |_, (): &mut ()| {
                all.wait();
                assert!(thread::current().id() == caller, "in a worker");
            };
            let payload = panic::catch_unwind(AssertUnwindSafe(|| pool.run(3, &work))).unwrap_err();
            assert_eq!(payload.downcast_ref(), Some(&"in a worker"));
        }
    }
}
