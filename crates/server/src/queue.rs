//! The requests that have choices to start, and whose turn it is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::answer::{Event, Sent, Update};
use crate::error::{Failure, Need};
use crate::field::Read;
use crate::order::{Choice, Choices};
use crate::pool::{Account, Charge, Reservation, Shortage};

/// How long a request waits for replies that others have left unread, while nothing runs.
const PATIENCE: Duration = Duration::from_secs(10);

/// A request, until its last choice has started.
pub(crate) struct Task {
    choices: Choices,
    started: usize,
    /// Since when it has had no memory to start in, though nothing ran.
    stuck: Option<Instant>,
    client: Arc<Client>,
}

/// What a request's running choices share.
pub(crate) struct Client {
    /// It closes when the client leaves.
    updates: UnboundedSender<Update>,
    pub arrived: Instant,
    /// For all that the request holds of the replies' pool.
    account: Account,
    running: AtomicUsize,
    _place: OwnedSemaphorePermit,
    _prompts: Charge,
}

/// One choice, from its start to its last update.
pub(crate) struct Turn {
    pub index: usize,
    pub client: Arc<Client>,
    room: Room,
}

/// The memory for what the engine and the parser hold of a choice.
struct Room {
    reservation: Option<Reservation>,
    /// What the choice has not yet used of that.
    unused: usize,
    beyond: Charge,
}

impl Room {
    fn new(account: &Account, reservation: Option<Reservation>) -> Self {
        Self { unused: reservation.as_ref().map_or(0, Reservation::bytes), reservation, beyond: account.empty() }
    }

    fn hold(&mut self, bytes: usize) -> Result<(), Shortage> {
        self.beyond.grow(bytes.saturating_sub(self.unused))?;
        self.unused = self.unused.saturating_sub(bytes);
        Ok(())
    }
}

impl Task {
    /// `prompts` is what the `choices` hold.
    pub fn new(
        choices: Choices,
        prompts: Charge,
        account: Account,
        place: OwnedSemaphorePermit,
        updates: UnboundedSender<Update>,
        arrived: Instant,
    ) -> Self {
        let running = AtomicUsize::new(0);
        let client = Client { updates, arrived, account, running, _place: place, _prompts: prompts };
        Self { choices, started: 0, stuck: None, client: Arc::new(client) }
    }

    fn waiting(&self) -> usize {
        self.choices.count() - self.started
    }

    fn is_light(&self) -> bool {
        self.client.account.is_small(self.choices.expected_bytes())
    }

    /// A heavy choice starts beside others only with room for its whole answer, so that none of them is cut short.
    fn find_room(&self, others_run: bool) -> Result<Room, Shortage> {
        let account = &self.client.account;
        let mut room = match account.reserve(self.choices.expected_bytes()) {
            Err(shortage) if others_run && !self.is_light() => return Err(shortage),
            reservation => Room::new(account, reservation.ok()),
        };
        room.hold(self.choices.starting_bytes()).map(|()| room)
    }

    fn start(&mut self, room: Room) -> (Turn, Choice) {
        self.stuck = None;
        let index = self.started;
        self.started += 1;
        self.client.running.fetch_add(1, Ordering::Relaxed);
        (Turn { index, client: self.client.clone(), room }, self.choices.get(index))
    }

    fn fail(self, failure: &Failure) {
        let updates = self.client.updates.clone();
        drop(self);
        updates.send(Err(failure.clone())).ok();
    }
}

impl Turn {
    pub fn client_has_left(&self) -> bool {
        self.client.updates.is_closed()
    }

    /// Charges for more that the choice holds until it ends.
    pub fn hold(&mut self, bytes: usize) -> Read<()> {
        self.room.hold(bytes).map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))
    }

    /// The event is charged until the request's handler has taken it.
    fn sent(&self, event: Event) -> Update {
        let charge = self.client.account.charge(event.bytes());
        let charge = charge.map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))?;
        Ok(Sent { choice: self.index, event, _charge: charge })
    }

    pub fn tell(&self, event: Event) -> Read<()> {
        self.client.updates.send(Ok(self.sent(event)?)).ok();
        Ok(())
    }

    /// Its last update. After the last choice's, the request's place is free before the client can ask again.
    pub fn end(mut self, last: Read<Event>) {
        drop(self.room.reservation.take());
        self.room.beyond = self.client.account.empty();
        let (update, updates) = (last.and_then(|event| self.sent(event)), self.client.updates.clone());
        drop(self);
        updates.send(update).ok();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.client.running.fetch_sub(1, Ordering::Relaxed);
    }
}

/// In the order in which they came, or last had a turn.
#[derive(Default)]
pub(crate) struct Queue(VecDeque<Task>);

impl Queue {
    pub fn extend(&mut self, tasks: impl Iterator<Item = Task>) {
        self.0.extend(tasks);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The choices that have not started.
    pub fn waiting(&self) -> usize {
        self.0.iter().map(Task::waiting).sum()
    }

    /// Drops the requests whose clients have left, and returns how many choices they had waiting.
    pub fn drop_abandoned(&mut self) -> usize {
        let before = self.waiting();
        self.0.retain(|task| !task.client.updates.is_closed());
        before - self.waiting()
    }

    pub fn fail_all(&mut self, failure: &Failure) {
        self.0.drain(..).for_each(|task| task.fail(failure));
    }

    /// The next choice of the request that has the fewest running. One that has no memory to run in keeps its place, and
    /// only light ones pass it. It is refused if nothing runs that would free some.
    pub fn next_turn(&mut self, others_run: bool) -> Option<(Turn, Choice)> {
        let mut order: Vec<usize> = (0..self.0.len()).collect();
        order.sort_by_key(|&at| self.0[at].client.running.load(Ordering::Relaxed));
        let mut one_waits = false;
        for at in order {
            let task = &mut self.0[at];
            if one_waits && !task.is_light() {
                continue;
            }
            match task.find_room(others_run) {
                Ok(room) => {
                    let mut task = self.0.remove(at)?;
                    let started = task.start(room);
                    self.0.extend((task.waiting() > 0).then_some(task));
                    return Some(started);
                }
                Err(_) if others_run => task.stuck = None,
                Err(Shortage::Busy) if task.stuck.get_or_insert_with(Instant::now).elapsed() < PATIENCE => {}
                Err(shortage) => {
                    self.0.remove(at)?.fail(&Failure::of_shortage(Need::Reply, shortage));
                    return None;
                }
            }
            one_waits = true;
        }
        None
    }
}
