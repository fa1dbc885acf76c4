//! Shares host work among threads that last only as long as it does.

use std::sync::Mutex;
use std::thread;

/// Gives each task to `work`, on a thread for each of `states`. The caller's thread has the first, and calls
/// `between` after each of its tasks. The first error stops all.
pub(crate) fn share<Task, State: Send, Error: Send>(
    states: &mut [State],
    tasks: impl Iterator<Item = Task> + Send,
    work: impl Fn(&mut State, Task) -> Result<(), Error> + Sync,
    between: &mut dyn FnMut() -> Result<(), Error>,
) -> Result<(), Error> {
    let queue = Mutex::new(Ok(tasks));
    let lock = || queue.lock().expect("a worker panicked");
    let serve = &|state: &mut State, between: &mut dyn FnMut() -> Result<(), Error>| {
        for task in std::iter::from_fn(|| lock().as_mut().ok()?.next()) {
            if let Err(error) = work(state, task).and_then(|()| between()) {
                *lock() = Err(error);
            }
        }
    };
    let Some((own, others)) = states.split_first_mut() else {
        assert!(lock().as_mut().is_ok_and(|tasks| tasks.next().is_none()), "tasks need a thread");
        return Ok(());
    };
    thread::scope(|scope| {
        for state in others {
            // If the system has no more threads to give, those that exist do the work.
            let _ = thread::Builder::new().spawn_scoped(scope, move || serve(state, &mut || Ok(())));
        }
        serve(own, between);
    });
    queue.into_inner().expect("a worker panicked").map(drop)
}

/// Gives each task to `work`, which takes some tenths of a millisecond, on up to `threads`.
pub(crate) fn each<Task: Send, Error: Send>(
    threads: usize,
    tasks: Vec<Task>,
    work: impl Fn(Task) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    /// Fewer are not worth starting a thread for.
    const TASKS_A_THREAD: usize = 6;
    let states = &mut vec![(); (tasks.len() / TASKS_A_THREAD).clamp(1, threads)];
    share(states, tasks.into_iter(), |(), task| work(task), &mut || Ok(()))
}
