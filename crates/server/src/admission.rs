//! A request's place in the queue, and the memory that its connection and its body hold.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::Shared;
use crate::connections::{self, Busy, Connection};
use crate::error::{Failure, Need};
use crate::field::Read;
use crate::pool::{Account, Charge};

const MAX_BODY: usize = 16 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Admitted {
    pub place: OwnedSemaphorePermit,
    pub body: Body,
    /// For all that the request holds of the queue's pool.
    pub account: Account,
    pub seat: Seat,
}

pub(crate) struct Body {
    pub bytes: Vec<u8>,
    charge: Charge,
}

/// Keeps a connection open and charged, until the last byte of its response has gone.
pub(crate) struct Seat {
    _busy: Busy,
    _charge: Charge,
}

fn too_large() -> Failure {
    let message = format!("the body is larger than the limit of {} MiB; send less", MAX_BODY >> 20);
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Takes a place in the queue before it keeps a byte, so that refused requests cost no memory.
pub(crate) async fn admit(shared: &Shared, request: Request) -> Read<Admitted> {
    let connection = request.extensions().get::<Arc<Connection>>().expect("each request has one").clone();
    let incoming = request.into_body();
    let declared = incoming.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let mut admitted = match enter(shared, &connection, declared) {
        Ok(admitted) => admitted,
        Err(failure) => return Err(refuse(incoming, failure).await),
    };
    let mut chunks = incoming.into_data_stream();
    let read = async {
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| Failure::invalid("body", "it was cut short; send it again"))?;
            admitted.body.append(&chunk, declared.unwrap_or(MAX_BODY))?;
        }
        Ok(())
    };
    let slow = || Failure::new(StatusCode::REQUEST_TIMEOUT, "the body took over a minute to arrive; send it again");
    match timeout(BODY_TIME, read).await.map_err(|_| slow())? {
        Ok(()) => Ok(admitted),
        Err(failure) => {
            let Admitted { place, body, seat, .. } = admitted;
            drop((place, body));
            let failure = refuse(axum::body::Body::from_stream(chunks), failure).await;
            drop(seat);
            Err(failure)
        }
    }
}

fn enter(shared: &Shared, connection: &Arc<Connection>, declared: Option<usize>) -> Read<Admitted> {
    shared.check_health()?;
    let (pool, length) = (&shared.budget.queued, declared.unwrap_or_default());
    if length > MAX_BODY {
        return Err(too_large());
    }
    let short = |shortage| Failure::of_shortage(Need::Queue, shortage);
    pool.check_size(connections::BYTES + length).map_err(short)?;
    let place = shared.places.clone().try_acquire_owned();
    let place = place.map_err(|_| Failure::busy("the queue is full (--queue-size)"))?;
    let account = pool.account();
    let seat = Seat { _charge: account.charge(connections::BYTES).map_err(short)?, _busy: connection.busy() };
    Ok(Admitted { place, body: Body { bytes: Vec::new(), charge: account.empty() }, account, seat })
}

impl Body {
    /// Its room grows with what has arrived, so that a length which is only declared takes nothing from others.
    fn append(&mut self, chunk: &[u8], most: usize) -> Read<()> {
        let length = self.bytes.len() + chunk.len();
        if length > most {
            return Err(too_large());
        } else if length > self.bytes.capacity() {
            let capacity = (length + length / 2).min(most);
            let grown = self.charge.grow(capacity - self.bytes.capacity());
            grown.map_err(|shortage| Failure::of_shortage(Need::Queue, shortage))?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// Reads a body to its end and drops it. A client that is still sending would see a reset, and not the answer.
pub(crate) async fn refuse(body: axum::body::Body, failure: Failure) -> Failure {
    let mut chunks = body.into_data_stream();
    timeout(BODY_TIME, async { while let Some(Ok(_)) = chunks.next().await {} }).await.ok();
    failure
}
