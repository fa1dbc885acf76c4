//! The RAM that a plan keeps for the requests of a front end, such as the server.

use outcore_memory::{Bytes, ContextSource, Plan};

/// Enough for a coding agent's first request, with its tools.
const LEAST: Bytes = Bytes::mib(24);
const LEAST_BYTES_A_SEQUENCE: usize = 128 << 10;
/// Enough for the largest requests that the server's limits allow.
const MOST: Bytes = Bytes::mib(2048);
/// Where the model fills RAM, requests take one part in this many of the RAM beyond the least that runs, up to a limit.
const CROWDED_SHARE: u64 = 64;
const CROWDED_MOST: Bytes = Bytes::mib(256);

/// How large [`crate::Account::Requests`] is. The engine only plans it: the front end keeps its requests within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestRam {
    /// A share for each position of each sequence.
    Positions,
    /// That, and the least that a server needs. The context is as long as a server's would be.
    Least,
    /// That, and RAM which the model can spare. All of the process's threads then share one heap.
    Ample,
}

impl RequestRam {
    /// For the plan of a lone sequence that a server takes its context from.
    pub(crate) fn at_most_least(self) -> Self {
        if self == Self::Ample { Self::Least } else { self }
    }

    /// What the least plan has beyond the share for each position.
    pub(crate) fn least(self, sequences: usize) -> Bytes {
        match self {
            Self::Positions => Bytes::ZERO,
            Self::Least | Self::Ample => LEAST + Bytes::of(sequences * LEAST_BYTES_A_SEQUENCE),
        }
    }

    /// What to add to the least `plan` without sending weights or context to a slower tier than they have.
    pub(crate) fn spared_by(self, plan: &Plan) -> Bytes {
        let beyond_least = plan.budgets.ram.saturating_sub(plan.minimum_bytes.ram);
        let share = Bytes(beyond_least.0 / CROWDED_SHARE).min(CROWDED_MOST);
        let unused = Bytes(plan.budgets.ram.saturating_sub(plan.bytes.ram).0 / 2).min(MOST);
        let uses_disk = plan.on_disk > Bytes::ZERO || plan.bytes.disk > Bytes::ZERO;
        let is_shortened = plan.context_source == ContextSource::Budgets;
        match self {
            Self::Least if is_shortened && !uses_disk => share,
            Self::Positions | Self::Least => Bytes::ZERO,
            Self::Ample if is_shortened || uses_disk => share.max(unused),
            Self::Ample => unused,
        }
    }
}
