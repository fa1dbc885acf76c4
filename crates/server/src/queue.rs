//! The requests that have choices to start, and whose turn it is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::{ApiError, ApiResult, MemoryUse};
use crate::generation_request::{Choice, Choices};
use crate::output::{ChoiceEvent, Event, Update};
use crate::pool::{Charge, PoolAccount, Reservation, Shortage};

/// How long a request waits for replies that others have left unread, while nothing runs.
const MEMORY_WAIT: Duration = Duration::from_secs(10);

/// A request, until its last choice has started.
pub(crate) struct QueuedRequest {
    choices: Choices,
    started: usize,
    /// Since when the request has had no memory to start in, though nothing ran.
    blocked_since: Option<Instant>,
    client: Arc<RequestContext>,
}

/// What a request's running choices share.
pub(crate) struct RequestContext {
    /// The channel closes when the client leaves.
    updates: UnboundedSender<Update>,
    pub arrived: Instant,
    /// The account for all that the request holds of the replies' pool.
    account: PoolAccount,
    running: AtomicUsize,
    _queue_permit: OwnedSemaphorePermit,
    _prompts: Charge,
}

/// One choice, from its start to its last update.
pub(crate) struct ChoiceHandle {
    pub index: usize,
    pub client: Arc<RequestContext>,
    memory: ChoiceMemory,
}

/// The memory for what the engine and the parser hold of a choice.
struct ChoiceMemory {
    reservation: Option<Reservation>,
    /// The bytes of the reservation that the choice has not yet used.
    unused: usize,
    overflow: Charge,
}

impl ChoiceMemory {
    fn new(account: &PoolAccount, reservation: Option<Reservation>) -> Self {
        Self { unused: reservation.as_ref().map_or(0, Reservation::bytes), reservation, overflow: account.empty() }
    }

    fn hold(&mut self, bytes: usize) -> Result<(), Shortage> {
        self.overflow.grow(bytes.saturating_sub(self.unused))?;
        self.unused = self.unused.saturating_sub(bytes);
        Ok(())
    }
}

impl QueuedRequest {
    /// `prompts` is the charge for what the `choices` hold.
    pub fn new(
        choices: Choices,
        prompts: Charge,
        account: PoolAccount,
        queue_permit: OwnedSemaphorePermit,
        updates: UnboundedSender<Update>,
        arrived: Instant,
    ) -> Self {
        let running = AtomicUsize::new(0);
        let client =
            RequestContext { updates, arrived, account, running, _queue_permit: queue_permit, _prompts: prompts };
        Self { choices, started: 0, blocked_since: None, client: Arc::new(client) }
    }

    fn waiting(&self) -> usize {
        self.choices.count() - self.started
    }

    fn is_small(&self) -> bool {
        self.client.account.is_small(self.choices.expected_bytes())
    }

    /// A large choice starts beside others only with room for its whole answer, so that none of them is cut short.
    fn reserve_memory(&self, others_run: bool) -> Result<ChoiceMemory, Shortage> {
        let account = &self.client.account;
        let mut memory = match account.reserve(self.choices.expected_bytes()) {
            Err(shortage) if others_run && !self.is_small() => return Err(shortage),
            reservation => ChoiceMemory::new(account, reservation.ok()),
        };
        memory.hold(self.choices.starting_bytes()).map(|()| memory)
    }

    fn start(&mut self, memory: ChoiceMemory) -> (ChoiceHandle, Choice) {
        self.blocked_since = None;
        let index = self.started;
        self.started += 1;
        self.client.running.fetch_add(1, Ordering::Relaxed);
        (ChoiceHandle { index, client: self.client.clone(), memory }, self.choices.get(index))
    }

    fn fail(self, failure: &ApiError) {
        let updates = self.client.updates.clone();
        drop(self);
        updates.send(Err(failure.clone())).ok();
    }
}

impl ChoiceHandle {
    pub fn client_has_left(&self) -> bool {
        self.client.updates.is_closed()
    }

    /// Charges for more that the choice holds until it ends.
    pub fn hold(&mut self, bytes: usize) -> ApiResult<()> {
        self.memory.hold(bytes).map_err(MemoryUse::Reply.error())
    }

    /// The event is charged until the request's handler has taken it.
    fn charged_update(&self, event: Event) -> Update {
        let charge = self.client.account.charge(event.bytes());
        let charge = charge.map_err(MemoryUse::Reply.error())?;
        Ok(ChoiceEvent { choice: self.index, event, _charge: charge })
    }

    pub fn emit(&self, event: Event) -> ApiResult<()> {
        self.client.updates.send(Ok(self.charged_update(event)?)).ok();
        Ok(())
    }

    /// Sends the choice's last update. After the last choice's, the request's permit is free before the client can ask
    /// again.
    pub fn end(mut self, last: ApiResult<Event>) {
        drop(self.memory.reservation.take());
        self.memory.overflow = self.client.account.empty();
        let update = last.and_then(|event| self.charged_update(event));
        let updates = self.client.updates.clone();
        drop(self);
        updates.send(update).ok();
    }
}

impl Drop for ChoiceHandle {
    fn drop(&mut self) {
        self.client.running.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The waiting requests, in the order in which they arrived or last started a choice.
#[derive(Default)]
pub(crate) struct Queue(VecDeque<QueuedRequest>);

impl Queue {
    pub fn extend(&mut self, requests: impl Iterator<Item = QueuedRequest>) {
        self.0.extend(requests);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number of choices that have not started.
    pub fn waiting(&self) -> usize {
        self.0.iter().map(QueuedRequest::waiting).sum()
    }

    /// Drops the requests whose clients have left, and returns how many choices they had waiting.
    pub fn drop_abandoned(&mut self) -> usize {
        let before = self.waiting();
        self.0.retain(|request| !request.client.updates.is_closed());
        before - self.waiting()
    }

    pub fn fail_all(&mut self, failure: &ApiError) {
        self.0.drain(..).for_each(|request| request.fail(failure));
    }

    /// The next choice of the request that has the fewest running. A request that has no memory to run in keeps its
    /// place, and only small requests pass it. It is refused if nothing runs that would free some.
    pub fn next_choice(&mut self, others_run: bool) -> Option<(ChoiceHandle, Choice)> {
        let mut by_priority: Vec<usize> = (0..self.0.len()).collect();
        by_priority.sort_by_key(|&at| self.0[at].client.running.load(Ordering::Relaxed));
        let mut is_one_blocked = false;
        for at in by_priority {
            let request = &mut self.0[at];
            if is_one_blocked && !request.is_small() {
                continue;
            }
            match request.reserve_memory(others_run) {
                Ok(memory) => {
                    let mut request = self.0.remove(at)?;
                    let started = request.start(memory);
                    self.0.extend((request.waiting() > 0).then_some(request));
                    return Some(started);
                }
                Err(_) if others_run => request.blocked_since = None,
                Err(Shortage::Busy)
                    if request.blocked_since.get_or_insert_with(Instant::now).elapsed() < MEMORY_WAIT => {}
                Err(shortage) => {
                    self.0.remove(at)?.fail(&ApiError::of_shortage(MemoryUse::Reply, shortage));
                    return None;
                }
            }
            is_one_blocked = true;
        }
        None
    }
}
