//! The way of a request that generates: from its body to the worker, and from the worker's updates to its client.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::Shared;
use crate::admission::{self, Admitted, Seat};
use crate::answer::{Answer, Change, Update};
use crate::api::{Api, Frames};
use crate::error::{Failure, Need};
use crate::field::{Field, Read};
use crate::outgoing::{CHUNK_BYTES, Outgoing, seated};
use crate::pool::{Account, Charge};
use crate::preparation::{Allowance, prepare};
use crate::queue::Task;

/// A request that the worker has, and its answer so far. If the client leaves, it is dropped, and the worker sees its
/// channel close.
struct Generation<A> {
    api: A,
    answer: Answer,
    updates: UnboundedReceiver<Update>,
    /// For all that the request holds of the replies' pool.
    account: Account,
    seat: Arc<Seat>,
    _api_charge: Charge,
}

pub(crate) async fn generate<A: Api>(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    respond::<A>(shared, request).await.unwrap_or_else(|failure| failure.response(A::SHAPE))
}

async fn respond<A: Api>(shared: Arc<Shared>, request: Request) -> Read<Response> {
    let arrived = Instant::now();
    let Admitted { place, body, account: queued, seat } = admission::admit(&shared, request).await?;
    let account = shared.budget.replies.account();
    let replies = account.clone();
    let read = move |body: &Field, shared: &Arc<Shared>, allowance: &Allowance| {
        let (api, order) = A::read(body, shared)?;
        let choices = order.choices(shared, allowance)?;
        let too_large = |shortage| Failure::of_shortage(Need::Reply, shortage);
        shared.budget.replies.check_size(choices.starting_bytes() + api.echoed_bytes()).map_err(too_large)?;
        let answer = Answer::new(shared.clone(), &order, &choices, api.shows_reasoning(), &replies)?;
        Ok((api, answer, choices, order.stream))
    };
    let (api, answer, choices, streams) = prepare(&shared, body, read).await?;
    let charge = |bytes| queued.charge(bytes).map_err(|shortage| Failure::of_shortage(Need::Queue, shortage));
    let (api_charge, choices_charge) = (charge(api.held_bytes())?, charge(choices.held_bytes())?);
    let (sender, updates) = mpsc::unbounded_channel();
    let task = Task::new(choices, choices_charge, account.clone(), place, sender, arrived);
    shared.tasks.send(task).map_err(|_| Failure::stopping())?;
    let generation = Generation { api, answer, updates, account, seat: Arc::new(seat), _api_charge: api_charge };
    if streams { generation.stream() } else { generation.whole().await }
}

impl<A: Api> Generation<A> {
    /// Adds the worker's next update to the answer.
    async fn advance(&mut self, mut listener: impl FnMut(&A, &Answer, usize, Change)) -> Read<()> {
        let Self { api, answer, updates, .. } = self;
        let sent = updates.recv().await.unwrap_or_else(|| Err(Failure::stopping()))?;
        answer.add(sent.choice, sent.event, &mut |answer, change| listener(api, answer, sent.choice, change))
    }

    async fn whole(mut self) -> Read<Response> {
        while !self.answer.is_finished() {
            self.advance(|_, _, _, _| ()).await?;
        }
        let outgoing = Outgoing::new(self.api.whole(&self.answer).to_string(), &self.answer, &self.account)?;
        let length = outgoing.length().map(|length| [(header::CONTENT_LENGTH, length)]);
        let next = async |(generation, mut outgoing): (Self, Outgoing)| {
            let chunk = seated(outgoing.next_chunk(&generation.answer)?, &generation.seat);
            // A client that reads quickly would otherwise keep the thread from `/health`.
            yield_now().await;
            Some((Ok::<_, Infallible>(chunk), (generation, outgoing)))
        };
        let body = Body::from_stream(stream::unfold((self, outgoing), next));
        Ok(([(header::CONTENT_TYPE, "application/json")], length, body).into_response())
    }

    fn stream(self) -> Read<Response> {
        let mut frames = Frames::default();
        self.api.start(&self.answer, &mut frames);
        let outgoing = Some(Outgoing::new(frames.take(), &self.answer, &self.account)?);
        let next = async |mut events: Events<A>| {
            let chunk = seated(events.next_chunk().await?, &events.generation.seat);
            Some((Ok::<_, Infallible>(chunk), events))
        };
        let body =
            Body::from_stream(stream::unfold(Events { generation: self, frames, outgoing, failed: false }, next));
        // The second header keeps nginx from holding the stream back.
        Ok(([("content-type", "text/event-stream"), ("x-accel-buffering", "no")], body).into_response())
    }
}

/// A stream of server-sent events.
struct Events<A> {
    generation: Generation<A>,
    frames: Frames,
    outgoing: Option<Outgoing>,
    failed: bool,
}

impl<A: Api> Events<A> {
    async fn next_chunk(&mut self) -> Option<String> {
        loop {
            if let Some(chunk) = self.outgoing.as_mut().and_then(|it| it.next_chunk(&self.generation.answer)) {
                if chunk.len() >= CHUNK_BYTES {
                    yield_now().await;
                }
                return Some(chunk);
            }
            self.outgoing = None;
            if self.failed || self.generation.answer.is_finished() {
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
    async fn next_events(&mut self) -> Read<Outgoing> {
        let Self { generation, frames, .. } = self;
        if !A::REPEATS_LOGPROBS {
            generation.answer.forget_sent_logprobs();
        }
        let ping = generation.answer.shared.settings.ping;
        let fill = async {
            while frames.is_empty() {
                generation.advance(|api, answer, choice, change| api.change(answer, choice, change, frames)).await?;
                if generation.answer.is_finished() {
                    generation.api.end(&generation.answer, frames);
                }
            }
            Read::Ok(())
        };
        match timeout(ping, fill).await {
            Ok(filled) => filled?,
            Err(_) => generation.api.ping(frames),
        }
        Outgoing::new(frames.take(), &generation.answer, &generation.account)
    }

    /// The stream's last event, which in some APIs repeats the answer so far.
    fn failure_event(&mut self, failure: &Failure) -> Read<Outgoing> {
        let Generation { api, answer, updates, account, .. } = &mut self.generation;
        self.failed = true;
        // This cancels the other choices, and frees what they have sent.
        *updates = mpsc::unbounded_channel().1;
        api.fail(answer, failure, &mut self.frames);
        Outgoing::new(self.frames.take(), answer, account)
    }

    /// The same without the answer, where memory has run out.
    fn short_failure_event(&mut self, failure: &Failure) -> String {
        let Generation { api, answer, .. } = &mut self.generation;
        answer.replies.iter_mut().for_each(|reply| reply.blocks.clear());
        api.fail(answer, failure, &mut self.frames);
        self.frames.take()
    }
}
