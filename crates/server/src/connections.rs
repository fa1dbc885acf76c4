//! Connections, from when they are accepted until they end. `axum::serve` would keep a silent one for ever.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;

/// How long a connection may take to bring its next request's headers. Clients' pools drop an idle one sooner, so
/// none sends on a connection that is just being closed.
const HEADER_TIME: Duration = Duration::from_secs(300);

/// Accepts until `closed`, and then waits for the requests that are under way.
pub(crate) async fn serve(mut listener: impl Listener, router: Router, closed: impl Future) {
    let (open, mut http, mut closed) = (GracefulShutdown::new(), http1::Builder::new(), pin!(closed));
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    loop {
        let (stream, _) = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut closed => break,
        };
        let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(open.watch(connection));
    }
    drop(listener);
    open.shutdown().await;
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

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
        let ((mut client, server), started) = (duplex(4096), Instant::now());
        let slow = get(async || {
            sleep(Duration::from_secs(1000)).await;
            "the answer"
        });
        tokio::spawn(serve(OneClient(Some(server)), Router::new().route("/", slow), sleep(Duration::from_secs(open))));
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
