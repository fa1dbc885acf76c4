//! How the plan's account for requests is divided among the phases of a request's life.
//!
//! A phase never borrows from another, so a full queue cannot keep a request from being read, or an answer from ending.

use std::sync::Arc;

use outcore::{Account, Plan};

use crate::connections::Capacity;
use crate::pool::MemoryPool;
use crate::preprocessing::Lanes;

/// Connections with no admitted request get one part in this many.
const CONNECTIONS_SHARE: usize = 6;

pub(crate) struct Budget {
    pub bytes: usize,
    pub connections: Capacity,
    /// The working memory in which bodies become prompts.
    pub lanes: Lanes,
    /// Admitted requests' connections, bodies, prompts and grammars.
    pub queued: Arc<MemoryPool>,
    /// Running choices, and replies until their clients have read them.
    pub replies: Arc<MemoryPool>,
}

impl Budget {
    pub fn of(plan: &Plan) -> Self {
        let entries = plan.accounts.iter().filter(|entry| entry.account == Account::Requests);
        let total: usize = entries.map(|entry| entry.bytes.as_usize()).sum();
        let connections = Capacity::within(total / CONNECTIONS_SHARE);
        let quarter = total.saturating_sub(connections.bytes()) / 4;
        Self {
            bytes: total,
            connections,
            lanes: Lanes::new(2 * quarter),
            queued: MemoryPool::new(quarter),
            replies: MemoryPool::new(quarter),
        }
    }

    /// What admitted requests hold between their phases.
    pub fn held(&self) -> usize {
        self.queued.held() + self.replies.held()
    }

    pub fn trim_if_due(&self) {
        self.queued.trim_if_due();
        self.replies.trim_if_due();
    }
}
