//! A limit on the connections that no request pays for. When it is reached, the one that has idled longest is closed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

/// How long a connection may stay in a full limiter while it sends the body of a request that was refused.
const BODY_GRACE: Duration = Duration::from_secs(1);
/// How often a connection that waits to enter looks for room.
const POLL: Duration = Duration::from_millis(5);

pub(crate) struct ConnectionLimiter {
    capacity: usize,
    members: Mutex<HashMap<u64, Member>>,
}

/// How a limiter knows a connection, and tells it to close.
#[derive(Clone)]
pub(crate) struct ConnectionHandle {
    pub id: u64,
    pub close: Arc<Notify>,
}

struct Member {
    close: Arc<Notify>,
    closable_from: Instant,
}

impl ConnectionLimiter {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, members: Mutex::default() }
    }

    fn members(&self) -> MutexGuard<'_, HashMap<u64, Member>> {
        self.members.lock().expect("nothing panics while it holds a lobby's lock")
    }

    /// Waits until there is room, or a member may be closed to make some. The new member may itself be closed after its
    /// `grace`.
    pub async fn enter(&self, handle: &ConnectionHandle, grace: Duration) {
        while !self.make_room() {
            sleep(POLL).await;
        }
        self.insert(handle, Instant::now() + grace);
    }

    pub fn mark_sending(&self, handle: &ConnectionHandle) {
        self.insert(handle, Instant::now() + BODY_GRACE);
    }

    /// Marks a connection that has had its response. It is closed if there is no room and no other may be closed.
    pub fn mark_idle(&self, handle: &ConnectionHandle) {
        self.leave(handle);
        if self.make_room() { self.insert(handle, Instant::now()) } else { handle.close.notify_one() }
    }

    pub fn leave(&self, handle: &ConnectionHandle) {
        self.members().remove(&handle.id);
    }

    fn insert(&self, handle: &ConnectionHandle, closable_from: Instant) {
        self.members().insert(handle.id, Member { close: handle.close.clone(), closable_from });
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
