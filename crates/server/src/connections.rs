//! Connections, from when they are accepted until they end. `axum::serve` would keep a silent one for ever.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::connection_limiter::{ConnectionHandle, ConnectionLimiter};
use crate::timed_writes::TimedWrites;

/// How long a connection may take to bring its next request's headers. Clients' pools drop an idle one sooner, so
/// none sends on a connection that is just being closed.
const HEADER_TIME: Duration = Duration::from_secs(300);
/// How long a new connection may stay in a full limiter before its first bytes, and then before its headers are whole.
const SILENT_GRACE: Duration = Duration::from_millis(500);
const HEADER_GRACE: Duration = Duration::from_millis(100);
/// How long a client may leave a response unread, once the system's buffers are full.
const WRITE_TIME: Duration = Duration::from_secs(300);
/// The most that is buffered each way, and so the most bytes in a request's headers.
const BUFFER_BYTES: usize = 32 << 10;
/// What a connection holds once its client has sent something, and before that.
pub(crate) const BYTES: usize = 64 << 10;
const SILENT_BYTES: usize = 1536;
const SILENT_FOR_EACH: usize = 16;
const MAX_CONNECTIONS: usize = 512;
/// Connections that the system holds until they are accepted.
const BACKLOG: i32 = 4096;

/// How many connections that have sent something may be open without an admitted request.
#[derive(Clone, Copy)]
pub(crate) struct Capacity(usize);

impl Capacity {
    pub fn within(bytes: usize) -> Self {
        Self((bytes / Self(1).bytes()).clamp(1, MAX_CONNECTIONS))
    }

    pub fn bytes(self) -> usize {
        self.0 * (BYTES + SILENT_FOR_EACH * SILENT_BYTES)
    }
}

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static {
    /// Returns once the client has sent something, or has left.
    fn first_bytes(&self) -> impl Future<Output = ()> + Send;
}

impl Socket for TcpStream {
    async fn first_bytes(&self) {
        self.readable().await.ok();
    }
}

/// Accepted connections inherit these settings.
pub(crate) fn configure(listener: &std::net::TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    // A token is a small packet, which should not wait for another.
    socket.set_tcp_nodelay(true)?;
    outcore_system::set_send_timeout(listener, WRITE_TIME)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)
}

struct Limiters {
    /// Connections that have sent nothing have no buffers yet, so many more fit.
    silent: ConnectionLimiter,
    active: ConnectionLimiter,
    /// The connections that have sent something, whether they are in that limiter or busy.
    active_count: AtomicUsize,
    /// Past so many, clients are told to close after each response, so that a limiter seldom closes one that is in use.
    max_kept_alive: usize,
}

pub(crate) struct Connection {
    handle: ConnectionHandle,
    limiters: Arc<Limiters>,
    is_busy: AtomicBool,
}

/// While this guard lasts, an admitted request pays for its connection, and no limiter closes it.
pub(crate) struct Busy(Arc<Connection>);

impl Connection {
    pub fn busy(self: &Arc<Self>) -> Busy {
        self.is_busy.store(true, Ordering::Relaxed);
        self.limiters.active.leave(&self.handle);
        Busy(self.clone())
    }

    /// Changes the connection's state in the limiter, unless the connection is busy.
    fn mark(&self, change: fn(&ConnectionLimiter, &ConnectionHandle)) {
        if !self.is_busy.load(Ordering::Relaxed) {
            change(&self.limiters.active, &self.handle);
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.is_busy.store(false, Ordering::Relaxed);
        self.0.mark(ConnectionLimiter::mark_idle);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.limiters.silent.leave(&self.handle);
        self.limiters.active.leave(&self.handle);
    }
}

/// Accepts until `closed`, and then waits for the requests that are under way.
pub(crate) async fn serve(
    mut listener: impl Listener<Io: Socket>,
    router: Router,
    capacity: Capacity,
    closed: impl Future,
) {
    let limiters = Arc::new(Limiters {
        silent: ConnectionLimiter::new(SILENT_FOR_EACH * capacity.0),
        active: ConnectionLimiter::new(capacity.0),
        active_count: 0.into(),
        max_kept_alive: capacity.0 - capacity.0 / 4,
    });
    let open = GracefulShutdown::new();
    let mut closed = pin!(closed);
    let (accepting, still_accepting) = watch::channel(());
    for id in 0.. {
        let handle = ConnectionHandle { id, close: Arc::default() };
        let accept = async {
            let (socket, _) = listener.accept().await;
            limiters.silent.enter(&handle, SILENT_GRACE).await;
            socket
        };
        let socket = tokio::select! {
            socket = accept => socket,
            _ = &mut closed => break,
        };
        let connection = Arc::new(Connection { handle, limiters: limiters.clone(), is_busy: false.into() });
        tokio::spawn(serve_connection(socket, connection, router.clone(), open.watcher(), still_accepting.clone()));
    }
    drop((listener, accepting));
    open.shutdown().await;
}

async fn serve_connection(
    socket: impl Socket,
    connection: Arc<Connection>,
    router: Router,
    watcher: Watcher,
    mut still_accepting: watch::Receiver<()>,
) {
    let Connection { handle, limiters, .. } = &*connection;
    let arrive = async {
        socket.first_bytes().await;
        limiters.active.enter(handle, HEADER_GRACE).await;
        limiters.silent.leave(handle);
    };
    tokio::select! {
        biased;
        () = handle.close.notified() => return,
        arrived = timeout(HEADER_TIME, arrive) => if arrived.is_err() { return },
        _ = still_accepting.changed() => return,
    }
    limiters.active_count.fetch_add(1, Ordering::Relaxed);
    // The box keeps the task of a silent connection small.
    let http = Box::pin(watcher.watch(serve_http(socket, connection.clone(), router)));
    tokio::select! {
        biased;
        _ = http => {}
        () = handle.close.notified() => {}
    }
    limiters.active_count.fetch_sub(1, Ordering::Relaxed);
}

fn serve_http(
    socket: impl Socket,
    connection: Arc<Connection>,
    router: Router,
) -> impl hyper_util::server::graceful::GracefulConnection {
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        let connection = connection.clone();
        connection.mark(ConnectionLimiter::mark_sending);
        request.extensions_mut().insert(connection.clone());
        let response = routes.call(request);
        async move {
            let mut response = response.await?;
            if connection.limiters.active_count.load(Ordering::Relaxed) > connection.limiters.max_kept_alive {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            connection.mark(ConnectionLimiter::mark_idle);
            Ok::<_, Infallible>(response)
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(BUFFER_BYTES);
    http.serve_connection(TokioIo::new(TimedWrites::new(socket, WRITE_TIME)), service)
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    impl Socket for DuplexStream {
        async fn first_bytes(&self) {}
    }

    struct OneClient(Option<DuplexStream>);

    impl Listener for OneClient {
        type Io = DuplexStream;
        type Addr = ();

        async fn accept(&mut self) -> (DuplexStream, ()) {
            if self.0.is_none() {
                pending::<()>().await;
            }
            (self.0.take().unwrap(), ())
        }

        fn local_addr(&self) -> std::io::Result<()> {
            Ok(())
        }
    }

    /// The seconds until the server hangs up on a client that sends this, and whether it answered. An answer takes
    /// 1,000 seconds, and the server is closed after `open`.
    async fn visit(sent: &str, open: u64) -> (u64, bool) {
        let (mut client, server) = duplex(4096);
        let started = Instant::now();
        let slow = get(async || {
            sleep(Duration::from_secs(1000)).await;
            "the answer"
        });
        let closed = sleep(Duration::from_secs(open));
        tokio::spawn(serve(OneClient(Some(server)), Router::new().route("/", slow), Capacity(1), closed));
        client.write_all(sent.as_bytes()).await.unwrap();
        let mut received = String::new();
        timeout(Duration::from_secs(5000), client.read_to_string(&mut received)).await.unwrap().unwrap();
        (started.elapsed().as_secs(), received.ends_with("the answer"))
    }

    #[tokio::test(start_paused = true)]
    async fn silence_ends_a_connection_and_a_slow_answer_does_not() {
        let request = "GET / HTTP/1.1\r\nHost: test\r\n\r\n";
        assert_eq!(visit("", 9000).await, (300, false));
        assert_eq!(visit(request.trim_end(), 9000).await, (300, false));
        assert_eq!(visit(request, 9000).await, (1300, true));
        assert_eq!(visit(request, 10).await, (1000, true));
    }
}
