//! A limit on the connections that no request pays for. When it is reached, the one that has idled longest is closed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

/// How long a connection may stay in a full lobby while it sends the body of a request that was refused.
const BODY_GRACE: Duration = Duration::from_secs(1);
/// How often a connection that waits at the door looks for room.
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct Lobby {
    capacity: usize,
    members: Mutex<HashMap<u64, Member>>,
}

/// How a lobby knows a connection, and tells it to close.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub id: u64,
    pub close: Arc<Notify>,
}

struct Member {
    close: Arc<Notify>,
    closable_from: Instant,
}

impl Lobby {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, members: Mutex::default() }
    }

    fn members(&self) -> MutexGuard<'_, HashMap<u64, Member>> {
        self.members.lock().expect("nothing panics while it holds a lobby's lock")
    }

    /// Waits until there is room, or a member may be closed to make some. It may itself be closed after its `grace`.
    pub async fn enter(&self, ticket: &Ticket, grace: Duration) {
        while !self.make_room() {
            sleep(POLL).await;
        }
        self.seat(ticket, Instant::now() + grace);
    }

    pub fn mark_sending(&self, ticket: &Ticket) {
        self.seat(ticket, Instant::now() + BODY_GRACE);
    }

    /// For a connection that has had its response. If no other may be closed, it is.
    pub fn mark_idle(&self, ticket: &Ticket) {
        self.leave(ticket);
        if self.make_room() { self.seat(ticket, Instant::now()) } else { ticket.close.notify_one() }
    }

    pub fn leave(&self, ticket: &Ticket) {
        self.members().remove(&ticket.id);
    }

    fn seat(&self, ticket: &Ticket, closable_from: Instant) {
        self.members().insert(ticket.id, Member { close: ticket.close.clone(), closable_from });
    }

    fn make_room(&self) -> bool {
        let mut members = self.members();
        if members.len() < self.capacity {
            return true;
        }
        let oldest = members.iter().map(|(&id, member)| (member.closable_from, id)).min();
        let closed = oldest.filter(|&(from, _)| from <= Instant::now()).and_then(|(_, id)| members.remove(&id));
        closed.inspect(|member| member.close.notify_one()).is_some()
    }
}
