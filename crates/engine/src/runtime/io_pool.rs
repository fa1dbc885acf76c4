//! Lasting threads for the host's work beside the kernels: loads, reads of experts, the spill file, the disk cache,
//! and a batch's inputs and samples.
//!
//! Nobody waits for a thread to become free. A caller works through its own tasks while threads help, and runs a
//! [`Ticket`] itself if no thread has started it. So one model's load cannot hold up another's step, and all work ends
//! even if the system gives no thread at all.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread::{self, JoinHandle};

use outcore_ops::{Error, Workers};

/// No lock here is held while a task runs, so none protects a half-made change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

trait Job: Send + Sync {
    /// Does one task, and returns whether there may be another. Jobs take turns.
    fn take_turn(&self) -> bool;
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Arc<dyn Job>>,
    threads: Vec<JoinHandle<()>>,
    /// How many of the threads are in a job's turn.
    busy: usize,
    stopped: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    job_added: Condvar,
    most_threads: usize,
}

impl Shared {
    fn serve(&self) {
        let mut queue = lock(&self.queue);
        while !queue.stopped {
            let Some(job) = queue.jobs.pop_front() else {
                queue = self.job_added.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            queue.busy += 1;
            drop(queue);
            let unfinished = job.take_turn().then_some(job);
            queue = lock(&self.queue);
            queue.busy -= 1;
            queue.jobs.extend(unfinished);
        }
    }
}

/// Clones are the same pool. Its threads start as they are first needed.
#[derive(Clone)]
pub(crate) struct IoPool(Arc<Shared>);

impl IoPool {
    pub fn new(most_threads: usize) -> Self {
        Self(Arc::new(Shared { queue: Mutex::default(), job_added: Condvar::new(), most_threads }))
    }

    /// Ends the threads. Callers then do all work themselves.
    pub fn stop(&self) {
        let mut queue = lock(&self.0.queue);
        queue.stopped = true;
        let threads = std::mem::take(&mut queue.threads);
        drop(queue);
        self.0.job_added.notify_all();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }

    /// Offers a job to so many threads.
    fn offer(&self, job: &Arc<dyn Job>, threads: usize) {
        let mut queue = lock(&self.0.queue);
        let wanted = (queue.busy + queue.jobs.len() + threads).min(self.0.most_threads);
        while queue.threads.len() < wanted && !queue.stopped {
            let shared = self.0.clone();
            let Ok(thread) = thread::Builder::new().name("outcore io".into()).spawn(move || shared.serve()) else {
                break;
            };
            queue.threads.push(thread);
        }
        let threads = threads.min(queue.threads.len());
        queue.jobs.extend(std::iter::repeat_n(job, threads).cloned());
        drop(queue);
        (0..threads).for_each(|_| self.0.job_added.notify_one());
    }

    /// Starts `work` in the background.
    pub fn spawn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Ticket<T> {
        let slot = Arc::new(Slot { stage: Mutex::new(Stage::Queued(Box::new(work))), done: Condvar::new() });
        self.offer(&(slot.clone() as Arc<dyn Job>), 1);
        Ticket(slot)
    }

    /// Gives each task to `work`, on up to `threads` threads with the caller's. That one calls `between` after each of
    /// its tasks. The first error stops all.
    pub fn share<Task, Failure: Send>(
        &self,
        threads: usize,
        tasks: impl Iterator<Item = Task> + Send,
        work: impl Fn(Task) -> Result<(), Failure> + Sync,
        between: &mut dyn FnMut() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let left = Mutex::new(Ok(tasks));
        let next = || lock(&left).as_mut().ok()?.next();
        let note = |result: Result<(), Failure>| {
            let mut left = lock(&left);
            if let (Ok(_), Err(error)) = (&*left, result) {
                *left = Err(error);
            }
        };
        let help = || next().map(|task| note(work(task))).is_some();
        self.with_help(threads.saturating_sub(1), &help, || {
            while let Some(task) = next() {
                note(work(task).and_then(|()| between()));
            }
        });
        left.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)
    }

    /// Does `own` work, while so many threads call `help` for as long as it returns true.
    fn with_help(&self, helpers: usize, help: &Help, own: impl FnOnce()) {
        if helpers == 0 {
            return own();
        }
        // SAFETY: threads call `help` only under the read lock, and it is taken away under the write lock below, after
        // a panic too. So no call outlives the borrow.
        let help = unsafe { std::mem::transmute::<&Help, &'static Help<'static>>(help) };
        let batch = Arc::new(Batch { help: RwLock::new(Some(help)), panic: Mutex::new(None) });
        let job: Arc<dyn Job> = batch.clone();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.offer(&job, helpers);
            own();
        }));
        *batch.help.write().unwrap_or_else(PoisonError::into_inner) = None;
        lock(&self.0.queue).jobs.retain(|other| !Arc::ptr_eq(other, &job));
        if let Some(panic) = outcome.err().or(lock(&batch.panic).take()) {
            resume_unwind(panic);
        }
    }
}

impl Workers for IoPool {
    fn for_each(
        &self,
        threads: usize,
        tasks: usize,
        work: &(dyn Fn(usize) -> Result<(), Error> + Sync),
    ) -> Result<(), Error> {
        self.share(threads, 0..tasks, work, &mut || Ok(()))
    }
}

type Help<'a> = dyn Fn() -> bool + Sync + 'a;

/// The tasks of one call, for as long as that lasts.
struct Batch {
    help: RwLock<Option<&'static Help<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job for Batch {
    fn take_turn(&self) -> bool {
        let help = self.help.read().unwrap_or_else(PoisonError::into_inner);
        catch_unwind(AssertUnwindSafe(|| help.is_some_and(|help| help()))).unwrap_or_else(|panic| {
            lock(&self.panic).get_or_insert(panic);
            false
        })
    }
}

enum Stage<T> {
    Queued(Box<dyn FnOnce() -> T + Send>),
    Running,
    Done(thread::Result<T>),
    Closed,
}

struct Slot<T> {
    stage: Mutex<Stage<T>>,
    done: Condvar,
}

impl<T> Slot<T> {
    /// Waits while a thread runs the work, and then takes its result, or the work itself if none has started it.
    fn close(&self) -> Stage<T> {
        let stage = self.done.wait_while(lock(&self.stage), |stage| matches!(stage, Stage::Running));
        std::mem::replace(&mut *stage.unwrap_or_else(PoisonError::into_inner), Stage::Closed)
    }
}

impl<T: Send> Job for Slot<T> {
    fn take_turn(&self) -> bool {
        let mut stage = lock(&self.stage);
        match std::mem::replace(&mut *stage, Stage::Running) {
            Stage::Queued(work) => {
                drop(stage);
                let result = catch_unwind(AssertUnwindSafe(work));
                *lock(&self.stage) = Stage::Done(result);
                self.done.notify_all();
            }
            other => *stage = other,
        }
        false
    }
}

/// Stands for work in the background. Dropping it cancels work that has not started, and waits for work that has.
pub(crate) struct Ticket<T>(Arc<Slot<T>>);

impl<T> Ticket<T> {
    pub fn wait(self) -> T {
        match self.0.close() {
            Stage::Queued(work) => work(),
            Stage::Done(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
            Stage::Running | Stage::Closed => unreachable!("only its ticket closes a slot"),
        }
    }
}

impl<T> Drop for Ticket<T> {
    fn drop(&mut self) {
        self.0.close();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::{Barrier, mpsc};

    use super::*;

    fn run_all<Task>(
        pool: &IoPool,
        threads: usize,
        tasks: impl Iterator<Item = Task> + Send,
        work: impl Fn(Task) + Sync,
    ) {
        let work = |task| {
            work(task);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = pool.share(threads, tasks, work, &mut || Ok(()));
    }

    #[test]
    fn each_task_runs_once_on_the_same_few_threads() {
        let pool = IoPool::new(3);
        let threads = Mutex::new(HashSet::new());
        for round in 0..500 {
            let counts: Vec<AtomicUsize> = (0..round % 23).map(|_| AtomicUsize::new(0)).collect();
            run_all(&pool, 1 + round % 6, counts.iter(), |count| {
                count.fetch_add(1, Ordering::SeqCst);
                lock(&threads).insert(thread::current().id());
            });
            assert!(counts.iter().all(|count| count.load(Ordering::SeqCst) == 1));
        }
        // These four tasks end only if each has a thread.
        let all = Barrier::new(4);
        run_all(&pool, 4, 0..4, |_| {
            all.wait();
            lock(&threads).insert(thread::current().id());
        });
        assert_eq!(lock(&threads).len(), 4);
        pool.stop();
    }

    #[test]
    fn nobody_waits_for_threads_that_are_busy_or_missing() {
        for most_threads in [0, 1] {
            let pool = IoPool::new(most_threads);
            let (started, has_started) = mpsc::channel();
            let (release, released) = mpsc::channel();
            let blocked = pool.spawn(move || started.send(()).is_ok() && released.recv().is_ok());
            if most_threads > 0 {
                has_started.recv().unwrap();
            }
            let sum = AtomicUsize::new(0);
            run_all(&pool, 4, 1..=10, |task| _ = sum.fetch_add(task, Ordering::SeqCst));
            assert_eq!((sum.into_inner(), pool.spawn(|| 7).wait()), (55, 7));
            drop(pool.spawn(|| panic!("a cancelled ticket never runs")));
            release.send(()).unwrap();
            assert!(blocked.wait());
            pool.stop();
        }
    }

    #[test]
    fn an_error_stops_the_tasks_and_a_panic_reaches_the_caller() {
        let pool = IoPool::new(2);
        let fails = |task: usize| if task == 5 { Err(task) } else { Ok(()) };
        assert_eq!(pool.share(3, 0.., fails, &mut || Ok(())), Err(5));
        assert_eq!(pool.share(3, 6.., fails, &mut || Err(0)), Err(0));

        let caller = thread::current().id();
        let both = Barrier::new(2);
        let panics = |_| {
            both.wait();
            assert!(thread::current().id() == caller, "in a helper");
        };
        let panic = catch_unwind(AssertUnwindSafe(|| run_all(&pool, 2, 0..2, panics))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"in a helper"));
        pool.stop();
    }
}
