//! Shares host work among threads that last only as long as it does.

use std::sync::Mutex;
use std::thread;

use crate::Error;

/// Gives each task to `work`, on up to `threads` threads that each keep one `State`. The caller's thread is one of
/// them, and calls `between` after each of its tasks. The first error stops all.
pub(crate) fn share<Task, State: Default>(
    threads: usize,
    tasks: impl Iterator<Item = Task> + Send,
    work: impl Fn(&mut State, Task) -> Result<(), Error> + Sync,
    between: &mut dyn FnMut() -> Result<(), Error>,
) -> Result<(), Error> {
    let queue = Mutex::new(Ok(tasks));
    let lock = || queue.lock().expect("a worker panicked");
    let serve = |between: &mut dyn FnMut() -> Result<(), Error>| {
        let mut state = State::default();
        for task in std::iter::from_fn(|| lock().as_mut().ok()?.next()) {
            if let Err(error) = work(&mut state, task).and_then(|()| between()) {
                *lock() = Err(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no more threads to give, those that exist do the work.
            let _ = thread::Builder::new().spawn_scoped(scope, || serve(&mut || Ok(())));
        }
        serve(between);
    });
    queue.into_inner().expect("a worker panicked").map(drop)
}
