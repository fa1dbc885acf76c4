//! The experts that one step has on their way from disk, in pieces that the I/O pool's threads take.
//!
//! Pieces of needed experts go first. Those of guessed experts keep the disk busy in between. A needed piece waits behind
//! all that the disk has been given, so a doubtful guess gets only a short queue.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use outcore_ops::Error;

use crate::runtime::{IoPool, Ticket};

/// A doubtful piece starts only while fewer pieces than this are in flight.
const DOUBTFUL_DEPTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Needed,
    Likely,
    Doubtful,
    /// The guess was wrong. Its pieces in flight end, and no more start.
    Abandoned,
}

impl Urgency {
    fn is_guess(self) -> bool {
        matches!(self, Self::Likely | Self::Doubtful)
    }
}

struct Read<Piece> {
    expert: usize,
    urgency: Urgency,
    /// The pieces that have not started, from the last.
    unread: Vec<Piece>,
    in_flight: usize,
    failure: Option<Error>,
}

impl<Piece> Read<Piece> {
    fn has_piece_to_start(&self) -> bool {
        !self.unread.is_empty() && self.urgency != Urgency::Abandoned && self.failure.is_none()
    }

    fn has_ended(&self) -> bool {
        self.in_flight == 0 && !self.has_piece_to_start()
    }
}

/// A guessed read that nothing is writing for any more.
pub(super) struct EndedGuess {
    pub expert: usize,
    pub is_whole: bool,
}

struct State<Piece> {
    /// In the order of their coming.
    reads: Vec<Read<Piece>>,
    /// The tickets of the pool that will still look for a piece.
    workers: usize,
}

impl<Piece> State<Piece> {
    fn in_flight(&self) -> usize {
        self.reads.iter().map(|read| read.in_flight).sum()
    }

    /// Starts the first of the most urgent pieces, if it is at least that `urgent`.
    fn start_piece(&mut self, urgent: Urgency) -> Option<(usize, Piece)> {
        let urgent = if self.in_flight() < DOUBTFUL_DEPTH { urgent } else { urgent.min(Urgency::Likely) };
        let open = self.reads.iter_mut().filter(|read| read.urgency <= urgent && read.has_piece_to_start());
        let read = open.min_by_key(|read| read.urgency)?;
        read.in_flight += 1;
        Some((read.expert, read.unread.pop()?))
    }

    /// How many pieces could be in flight.
    fn work(&self) -> usize {
        let unread = |urgency: Urgency| -> usize {
            self.reads.iter().filter(|read| read.urgency == urgency).map(|read| read.unread.len()).sum()
        };
        let urgent = self.in_flight() + unread(Urgency::Needed) + unread(Urgency::Likely);
        urgent.max(DOUBTFUL_DEPTH.min(urgent + unread(Urgency::Doubtful)))
    }
}

type ReadPiece<Piece> = dyn Fn(&Piece) -> Result<(), Error> + Send + Sync;

struct Shared<Piece> {
    state: Mutex<State<Piece>>,
    needed_read_ended: Condvar,
    read_piece: Box<ReadPiece<Piece>>,
}

/// Ends a piece, after a panic too.
struct InFlight<'a, Piece> {
    shared: &'a Shared<Piece>,
    expert: usize,
    failure: Option<Error>,
}

impl<Piece> Drop for InFlight<'_, Piece> {
    fn drop(&mut self) {
        let panic = thread::panicking().then(|| Error::Device("a thread panicked while it read an expert".into()));
        let mut state = self.shared.state();
        let read = state.reads.iter_mut().find(|read| read.expert == self.expert).expect("it has not ended");
        read.in_flight -= 1;
        read.failure = read.failure.take().or(self.failure.take()).or(panic);
        if read.urgency == Urgency::Needed && read.has_ended() {
            self.shared.needed_read_ended.notify_one();
        }
    }
}

impl<Piece> Shared<Piece> {
    fn state(&self) -> MutexGuard<'_, State<Piece>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads pieces that are at least that `urgent`, and returns with the lock under which it has found no more.
    fn work(&self, urgent: Urgency) -> MutexGuard<'_, State<Piece>> {
        loop {
            let mut state = self.state();
            let Some((expert, piece)) = state.start_piece(urgent) else { return state };
            drop(state);
            let mut in_flight = InFlight { shared: self, expert, failure: None };
            in_flight.failure = (self.read_piece)(&piece).err();
            drop(in_flight);
        }
    }
}

/// Dropping the queue abandons its reads, and waits for the pieces in flight.
pub(super) struct ReadQueue<Piece> {
    shared: Arc<Shared<Piece>>,
    io_pool: IoPool,
    /// The most threads that read.
    depth: usize,
    tickets: Vec<Ticket<()>>,
}

impl<Piece: Send + 'static> ReadQueue<Piece> {
    pub fn new(
        io_pool: IoPool,
        depth: usize,
        read_piece: impl Fn(&Piece) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        let state = Mutex::new(State { reads: Vec::new(), workers: 0 });
        let shared = Arc::new(Shared { state, needed_read_ended: Condvar::new(), read_piece: Box::new(read_piece) });
        Self { shared, io_pool, depth, tickets: Vec::new() }
    }

    /// The expert must not be in the queue. Call [`Self::start`] afterwards.
    pub fn add(&mut self, expert: usize, urgency: Urgency, mut pieces: Vec<Piece>) {
        pieces.reverse();
        self.shared.state().reads.push(Read { expert, urgency, unread: pieces, in_flight: 0, failure: None });
    }

    /// Has as many threads read as there is work for.
    pub fn start(&mut self) {
        let mut state = self.shared.state();
        let more = state.work().min(self.depth).saturating_sub(state.workers);
        state.workers += more;
        drop(state);
        for _ in 0..more {
            let shared = self.shared.clone();
            self.tickets.push(self.io_pool.spawn(move || shared.work(Urgency::Doubtful).workers -= 1));
        }
    }

    /// Makes each guessed read needed or abandoned, if it is known whether its expert `is_chosen`.
    pub fn settle_guesses(&mut self, is_chosen: impl Fn(usize) -> Option<bool>) {
        for read in self.shared.state().reads.iter_mut().filter(|read| read.urgency.is_guess()) {
            match is_chosen(read.expert) {
                Some(true) => read.urgency = Urgency::Needed,
                Some(false) => read.urgency = Urgency::Abandoned,
                None => {}
            }
        }
    }

    pub fn needed_experts(&self) -> Vec<usize> {
        let state = self.shared.state();
        state.reads.iter().filter(|read| read.urgency == Urgency::Needed).map(|read| read.expert).collect()
    }

    pub fn guesses(&self) -> usize {
        self.shared.state().reads.iter().filter(|read| read.urgency.is_guess()).count()
    }

    /// A guess that ends in failure is no error: its expert is read again if it is needed later.
    pub fn take_ended_guesses(&mut self) -> Vec<EndedGuess> {
        let mut state = self.shared.state();
        let ended = state.reads.extract_if(.., |read| read.urgency != Urgency::Needed && read.has_ended());
        ended
            .map(|read| EndedGuess { expert: read.expert, is_whole: read.unread.is_empty() && read.failure.is_none() })
            .collect()
    }

    /// Whether [`Self::await_needed`] would have to wait.
    pub fn lacks_needed(&self) -> bool {
        self.shared.state().reads.iter().any(|read| read.urgency == Urgency::Needed && !read.has_ended())
    }

    /// Reads the needed pieces that no thread has started, and waits for the others.
    pub fn await_needed(&mut self) -> Result<(), Error> {
        let is_needed = |read: &Read<Piece>| read.urgency == Urgency::Needed;
        let is_waiting = |state: &mut State<Piece>| state.reads.iter().any(|read| is_needed(read) && !read.has_ended());
        let state = self.shared.needed_read_ended.wait_while(self.shared.work(Urgency::Needed), is_waiting);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let ended: Vec<_> = state.reads.extract_if(.., |read| is_needed(read)).collect();
        ended.into_iter().find_map(|read| read.failure).map_or(Ok(()), Err)
    }
}

impl<Piece> ReadQueue<Piece> {
    /// Abandons all reads, and waits until they have ended.
    pub fn stop(&mut self) {
        self.shared.state().reads.iter_mut().for_each(|read| read.urgency = Urgency::Abandoned);
        self.tickets.clear();
    }
}

impl<Piece> Drop for ReadQueue<Piece> {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use outcore_ops::Random;

    use super::*;

    const PIECES: usize = 3;

    /// A piece is its expert's number. Every seventh expert cannot be read.
    fn queue(io_pool: &IoPool) -> (ReadQueue<usize>, Arc<Mutex<Vec<usize>>>) {
        let log = Arc::new(Mutex::new(Vec::new()));
        let own = log.clone();
        let read_piece = move |&expert: &usize| {
            thread::yield_now();
            own.lock().unwrap().push(expert);
            if expert % 7 == 6 { Err(Error::DeviceLost) } else { Ok(()) }
        };
        (ReadQueue::new(io_pool.clone(), 6, read_piece), log)
    }

    #[test]
    fn needed_pieces_go_before_older_guesses() {
        let (mut queue, log) = queue(&IoPool::new(0));
        let urgencies = [Urgency::Likely, Urgency::Doubtful, Urgency::Doubtful, Urgency::Likely, Urgency::Needed];
        for (expert, urgency) in urgencies.into_iter().enumerate() {
            queue.add(expert, urgency, vec![expert; 2]);
        }
        queue.settle_guesses(|expert| [Some(false), None, Some(true), None][expert]);
        drop(queue.shared.work(Urgency::Doubtful));
        assert_eq!(*log.lock().unwrap(), [2, 2, 4, 4, 3, 3, 1, 1]);
    }

    #[test]
    fn a_read_that_has_ended_is_left_alone_and_only_needed_ones_fail() {
        let mut random = Random(1);
        for threads in [0, 1, 5].repeat(20) {
            let io_pool = IoPool::new(threads);
            let (mut queue, log) = queue(&io_pool);
            let pieces_read = |expert: usize| log.lock().unwrap().iter().filter(|&&it| it == expert).count();
            let mut at_end = BTreeMap::new();
            for expert in 0..40 {
                queue.add(
                    expert,
                    [Urgency::Needed, Urgency::Likely, Urgency::Doubtful][random.below(3)],
                    vec![expert; PIECES],
                );
                let turn = random.below(5);
                let verdicts = [Some(true), Some(false), None];
                queue.settle_guesses(|guessed| verdicts[((guessed + turn) % 5).min(2)]);
                queue.start();
                let needed = queue.needed_experts();
                assert_eq!(queue.await_needed().is_err(), needed.iter().any(|expert| expert % 7 == 6));
                assert!(needed.iter().all(|&expert| expert % 7 == 6 || pieces_read(expert) == PIECES));
                at_end.extend(needed.into_iter().map(|expert| (expert, pieces_read(expert))));
                if expert == 39 {
                    queue.stop();
                }
                for EndedGuess { expert, is_whole } in queue.take_ended_guesses() {
                    assert_eq!(is_whole, expert % 7 != 6 && pieces_read(expert) == PIECES);
                    at_end.insert(expert, pieces_read(expert));
                }
            }
            io_pool.stop();
            assert_eq!(at_end, (0..40).map(|expert| (expert, pieces_read(expert))).collect());
        }
    }
}
