//! A request's queue permit, and the memory that its connection and its body hold.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::ServerState;
use crate::connections::{self, Busy, Connection};
use crate::error::{ApiError, ApiResult, MemoryUse};
use crate::pool::{Charge, PoolAccount};

const MAX_BODY: usize = 16 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Admitted {
    pub queue_permit: OwnedSemaphorePermit,
    pub body: Body,
    /// The account for all that the request holds of the queue's pool.
    pub account: PoolAccount,
    pub connection_guard: ConnectionGuard,
}

pub(crate) struct Body {
    pub bytes: Vec<u8>,
    charge: Charge,
}

/// Keeps a connection open and charged, until the last byte of its response has gone.
pub(crate) struct ConnectionGuard {
    _busy: Busy,
    _charge: Charge,
}

fn too_large() -> ApiError {
    let message = format!("the body is larger than the limit of {} MiB; send less", MAX_BODY >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Takes a queue permit before keeping a byte, so that refused requests cost no memory.
pub(crate) async fn admit(state: &ServerState, request: Request) -> ApiResult<Admitted> {
    let connection = request.extensions().get::<Arc<Connection>>().expect("each request has one").clone();
    let incoming = request.into_body();
    let declared = incoming.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let mut admitted = match enter(state, &connection, declared) {
        Ok(admitted) => admitted,
        Err(failure) => return Err(refuse(incoming, failure).await),
    };
    let mut chunks = incoming.into_data_stream();
    let read = async {
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| ApiError::invalid("body", "it was cut short; send it again"))?;
            admitted.body.append(&chunk, declared.unwrap_or(MAX_BODY))?;
        }
        Ok(())
    };
    let slow = || ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute to arrive; send it again");
    match timeout(BODY_TIME, read).await.map_err(|_| slow())? {
        Ok(()) => Ok(admitted),
        Err(failure) => {
            let Admitted { queue_permit, body, connection_guard, .. } = admitted;
            drop((queue_permit, body));
            let failure = refuse(axum::body::Body::from_stream(chunks), failure).await;
            drop(connection_guard);
            Err(failure)
        }
    }
}

fn enter(state: &ServerState, connection: &Arc<Connection>, declared: Option<usize>) -> ApiResult<Admitted> {
    state.check_health()?;
    let pool = &state.budget.queued;
    let length = declared.unwrap_or_default();
    if length > MAX_BODY {
        return Err(too_large());
    }
    let queue_error = MemoryUse::Queue.error();
    pool.check_size(connections::BYTES + length).map_err(queue_error)?;
    let queue_permit = state.queue_permits.clone().try_acquire_owned();
    let queue_permit = queue_permit.map_err(|_| ApiError::busy("the queue is full (--queue-size)"))?;
    let account = pool.account();
    let connection_guard =
        ConnectionGuard { _charge: account.charge(connections::BYTES).map_err(queue_error)?, _busy: connection.busy() };
    Ok(Admitted { queue_permit, body: Body { bytes: Vec::new(), charge: account.empty() }, account, connection_guard })
}

impl Body {
    /// The buffer grows with what has arrived, so that a length which is only declared takes nothing from others.
    fn append(&mut self, chunk: &[u8], max_length: usize) -> ApiResult<()> {
        let length = self.bytes.len() + chunk.len();
        if length > max_length {
            return Err(too_large());
        } else if length > self.bytes.capacity() {
            let capacity = (length + length / 2).min(max_length);
            let grown = self.charge.grow(capacity - self.bytes.capacity());
            grown.map_err(MemoryUse::Queue.error())?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// Reads a body to its end and drops it. A client that is still sending would see a reset, and not the answer.
pub(crate) async fn refuse(body: axum::body::Body, failure: ApiError) -> ApiError {
    let mut chunks = body.into_data_stream();
    timeout(BODY_TIME, async { while let Some(Ok(_)) = chunks.next().await {} }).await.ok();
    failure
}
