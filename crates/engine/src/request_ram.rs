//! The RAM that a plan keeps for the requests of a front end, such as the server.

use crate::{Bytes, Plan};

/// Enough for a coding agent's first request, with its tools.
const LEAST: Bytes = Bytes::mib(24);
const LEAST_BYTES_A_SEQUENCE: usize = 128 << 10;
/// Enough for the largest requests that the server's limits allow.
const MOST: Bytes = Bytes::mib(2048);
/// Where weights already go to disk, requests take one part in this many of the RAM beyond the least that runs.
const CROWDED_SHARE: u64 = 128;

/// How large [`crate::Account::Requests`] is. The engine only plans it: the front end keeps its requests within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestRam {
    /// A share for each position of each sequence.
    Positions,
    /// That, and the least that a server needs.
    Least,
    /// That, and RAM which the model can spare. All of the process's threads then share one heap.
    Ample,
}

impl RequestRam {
    /// What the least plan has beyond the share for each position.
    pub(crate) fn least(self, sequences: usize) -> Bytes {
        match self {
            Self::Positions => Bytes::ZERO,
            Self::Least | Self::Ample => LEAST + Bytes::of(sequences * LEAST_BYTES_A_SEQUENCE),
        }
    }

    /// What `plan` can give up without moving its weights or its context to a slower path.
    pub(crate) fn spared_by(plan: &Plan) -> Bytes {
        let spared = if plan.on_disk > Bytes::ZERO {
            plan.budgets.ram.saturating_sub(plan.minimum_bytes.ram).0 / CROWDED_SHARE
        } else {
            plan.budgets.ram.saturating_sub(plan.bytes.ram).0 / 2
        };
        Bytes(spared).min(MOST)
    }
}
