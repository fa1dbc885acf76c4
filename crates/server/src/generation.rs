//! The path of a request that generates: from its body to the worker, and from the worker's updates to its client.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};

use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::ServerState;
use crate::admission::{self, Admitted, ConnectionGuard};
use crate::api::{Api, SseBuffer};
use crate::error::{ApiError, ApiResult, MemoryUse};
use crate::field::Field;
use crate::generation_request::Choices;
use crate::outgoing::{CHUNK_BYTES, Outgoing, chunked_json, guarded_chunk};
use crate::output::{ReplyChange, RequestOutput, Update};
use crate::pool::{Charge, PoolAccount};
use crate::preprocessing::{ScratchBudget, preprocess};
use crate::queue::QueuedRequest;

/// A request that the worker has, and its output so far. If the client leaves, this is dropped, and the worker sees its
/// channel close.
struct Generation<A> {
    api: A,
    output: RequestOutput,
    updates: UnboundedReceiver<Update>,
    /// The account for all that the request holds of the replies' pool.
    account: PoolAccount,
    connection_guard: Arc<ConnectionGuard>,
    _api_charge: Charge,
}

/// What preprocessing makes of a request's body.
struct Preprocessed<A> {
    api: A,
    output: RequestOutput,
    choices: Choices,
    streams: bool,
}

pub(crate) async fn generate<A: Api>(State(state): State<Arc<ServerState>>, request: Request) -> Response {
    respond::<A>(state, request).await.unwrap_or_else(|failure| failure.response(A::ERROR_FORMAT))
}

async fn respond<A: Api>(state: Arc<ServerState>, request: Request) -> ApiResult<Response> {
    let arrived = Instant::now();
    let Admitted { queue_permit, body, account: queued, connection_guard } = admission::admit(&state, request).await?;
    let account = state.budget.replies.account();
    let replies = account.clone();
    let read = move |body: &Field, state: &Arc<ServerState>, scratch: &ScratchBudget| {
        let (api, request) = A::read(body, state)?;
        let choices = request.choices(state, scratch)?;
        let too_large = MemoryUse::Reply.error();
        let least = choices.starting_bytes() + choices.scored_bytes() + api.echoed_bytes();
        state.budget.replies.check_size(least).map_err(too_large)?;
        let output = RequestOutput::new(state.clone(), &request, &choices, api.shows_reasoning(), &replies)?;
        Ok(Preprocessed { api, output, choices, streams: request.stream })
    };
    let Preprocessed { api, output, choices, streams } = preprocess(&state, body, read).await?;
    let charge = |bytes| queued.charge(bytes).map_err(MemoryUse::Queue.error());
    let api_charge = charge(api.held_bytes())?;
    let choices_charge = charge(choices.held_bytes())?;
    let (sender, updates) = mpsc::unbounded_channel();
    let queued_request = QueuedRequest::new(choices, choices_charge, account.clone(), queue_permit, sender, arrived);
    state.requests.send(queued_request).map_err(|_| ApiError::stopping())?;
    let generation = Generation {
        api,
        output,
        updates,
        account,
        connection_guard: Arc::new(connection_guard),
        _api_charge: api_charge,
    };
    if streams { generation.stream() } else { generation.full_response().await }
}

impl<A: Api> Generation<A> {
    /// Adds the worker's next update to the output.
    async fn advance(&mut self, mut listener: impl FnMut(&A, &RequestOutput, usize, ReplyChange)) -> ApiResult<()> {
        let Self { api, output, updates, .. } = self;
        let update = updates.recv().await.unwrap_or_else(|| Err(ApiError::stopping()))?;
        output.add(update.choice, update.event, &mut |output, change| listener(api, output, update.choice, change))
    }

    async fn full_response(mut self) -> ApiResult<Response> {
        while !self.output.is_finished() {
            self.advance(|_, _, _, _| ()).await?;
        }
        let mut outgoing =
            Outgoing::new(self.api.full_response(&self.output).to_string(), &self.output, &self.account)?;
        let length = outgoing.length();
        let connection_guard = self.connection_guard.clone();
        let chunks = std::iter::from_fn(move || {
            // The body keeps the whole generation, and so all of its charges.
            let generation = &self;
            outgoing.next_chunk(&generation.output)
        });
        Ok(chunked_json(chunks, length, connection_guard))
    }

    fn stream(self) -> ApiResult<Response> {
        let mut sse = SseBuffer::default();
        self.api.start(&self.output, &mut sse);
        let outgoing = Some(Outgoing::new(sse.take(), &self.output, &self.account)?);
        let next = async |mut events: EventStream<A>| {
            let chunk = guarded_chunk(events.next_chunk().await?, &events.generation.connection_guard);
            Some((Ok::<_, Infallible>(chunk), events))
        };
        let body =
            Body::from_stream(stream::unfold(EventStream { generation: self, sse, outgoing, failed: false }, next));
        // The second header keeps nginx from holding the stream back.
        Ok(([("content-type", "text/event-stream"), ("x-accel-buffering", "no")], body).into_response())
    }
}

/// A stream of server-sent events.
struct EventStream<A> {
    generation: Generation<A>,
    sse: SseBuffer,
    outgoing: Option<Outgoing>,
    failed: bool,
}

impl<A: Api> EventStream<A> {
    async fn next_chunk(&mut self) -> Option<String> {
        loop {
            if let Some(chunk) = self.outgoing.as_mut().and_then(|it| it.next_chunk(&self.generation.output)) {
                if chunk.len() >= CHUNK_BYTES {
                    yield_now().await;
                }
                return Some(chunk);
            }
            self.outgoing = None;
            if self.failed || self.generation.output.is_finished() {
                return None;
            }
            match self.next_events().await {
                Ok(outgoing) => self.outgoing = Some(outgoing),
                Err(failure) => match self.failure_event(&failure) {
                    Ok(outgoing) => self.outgoing = Some(outgoing),
                    Err(_) => return Some(self.short_failure_event(&failure)),
                },
            }
        }
    }

    /// The events of the next updates, or a ping if none comes.
    async fn next_events(&mut self) -> ApiResult<Outgoing> {
        let Self { generation, sse, .. } = self;
        if !A::REPEATS_LOGPROBS {
            generation.output.forget_sent_logprobs();
        }
        let ping = generation.output.state.settings.ping;
        let fill = async {
            while sse.is_empty() {
                generation.advance(|api, output, choice, change| api.change(output, choice, change, sse)).await?;
                if generation.output.is_finished() {
                    generation.api.end(&generation.output, sse);
                }
            }
            ApiResult::Ok(())
        };
        match timeout(ping, fill).await {
            Ok(filled) => filled?,
            Err(_) => generation.api.ping(sse),
        }
        Outgoing::new(sse.take(), &generation.output, &generation.account)
    }

    /// The stream's last event, which in some APIs repeats the output so far.
    fn failure_event(&mut self, failure: &ApiError) -> ApiResult<Outgoing> {
        let Generation { api, output, updates, account, .. } = &mut self.generation;
        self.failed = true;
        // This cancels the other choices, and frees what they have sent.
        *updates = mpsc::unbounded_channel().1;
        api.fail(output, failure, &mut self.sse);
        Outgoing::new(self.sse.take(), output, account)
    }

    /// The stream's last event without the output so far, for when memory has run out.
    fn short_failure_event(&mut self, failure: &ApiError) -> String {
        let Generation { api, output, .. } = &mut self.generation;
        output.replies.iter_mut().for_each(|reply| reply.blocks.clear());
        api.fail(output, failure, &mut self.sse);
        self.sse.take()
    }
}
