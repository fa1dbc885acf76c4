//! The requests that have choices to start, and whose turn it is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::answer::{Event, Sent, Update};
use crate::error::{Failure, Need};
use crate::field::Read;
use crate::order::{Choice, Choices};
use crate::pool::{Account, Charge};

/// A request, until its last choice has started.
pub(crate) struct Task {
    choices: Choices,
    started: usize,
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
    /// What the engine and the parser hold for it.
    charge: Charge,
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
        Self { choices, started: 0, client: Arc::new(client) }
    }

    fn waiting(&self) -> usize {
        self.choices.count() - self.started
    }

    fn start(&mut self, charge: Charge) -> (Turn, Choice) {
        let index = self.started;
        self.started += 1;
        self.client.running.fetch_add(1, Ordering::Relaxed);
        (Turn { index, client: self.client.clone(), charge }, self.choices.get(index))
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
        self.charge.grow(bytes).map_err(|shortage| Failure::of_shortage(Need::Reply, shortage))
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
        self.charge = self.client.account.empty();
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

    /// The next choice of the request that has the fewest running. One that has no memory to run in keeps its place
    /// while `others_run`, since they will free some, and is refused otherwise.
    pub fn next_turn(&mut self, others_run: bool) -> Option<(Turn, Choice)> {
        let mut order: Vec<usize> = (0..self.0.len()).collect();
        order.sort_by_key(|&at| self.0[at].client.running.load(Ordering::Relaxed));
        let (at, charge) = order.into_iter().find_map(|at| {
            let Task { choices, client, .. } = &self.0[at];
            let charge = client.account.charge(choices.running_bytes());
            (charge.is_ok() || !others_run).then_some((at, charge))
        })?;
        let mut task = self.0.remove(at)?;
        match charge {
            Ok(charge) => {
                let (turn, choice) = task.start(charge);
                self.0.extend((task.waiting() > 0).then_some(task));
                Some((turn, choice))
            }
            Err(shortage) => {
                task.fail(&Failure::of_shortage(Need::Reply, shortage));
                None
            }
        }
    }
}
