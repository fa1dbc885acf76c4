//! Requests to the hub: proxies, certificates, redirects and the token, and the waits between tries.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use ureq::http::{HeaderValue, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Timeout};
use url::Url;

use crate::environment::{self, Token, setting};
use crate::proxy::{self, Proxy};
use crate::retry::{self, Backoff, Failure, Transient};
use crate::{Frontend, refusal};

/// How many requests may be in flight at once.
pub const CONNECTIONS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 10;
/// A shorter wait passes without a note.
const NOTED_WAIT: Duration = Duration::from_secs(1);
pub const COMMIT_HEADER: &str = "x-repo-commit";

pub type Response = ureq::http::Response<Body>;

pub enum Request {
    /// What the hub knows of a file. It tells that along with its redirect, which is then not followed.
    Head,
    Get,
    Range(Range<u64>),
}

pub struct Client<'a> {
    agent: Agent,
    endpoint: Url,
    /// The repository, as `owner/repo`.
    id: String,
    token: Option<Token>,
    frontend: &'a dyn Frontend,
    /// Until a server has answered, one that cannot be reached is not waited for: the machine is likely offline.
    has_been_answered: AtomicBool,
    pause: Mutex<Pause>,
    cancellation: Condvar,
}

/// Holds back all threads' requests, since a server that is busy for one is busy for all.
struct Pause {
    until: Instant,
    is_cancelled: bool,
}

impl<'a> Client<'a> {
    pub fn new(id: String, frontend: &'a dyn Frontend) -> Result<Self> {
        let endpoint = Url::parse(&environment::endpoint()).ok().filter(is_web);
        let endpoint = endpoint.context("HF_ENDPOINT is not a web address\n  write it as https://host")?;
        let token = environment::token();
        if let Some(Token { secret, source }) = &token {
            let is_valid = secret.chars().all(|each| each.is_ascii_graphic());
            ensure!(is_valid, "the token in {source} has characters that no token has\n  copy it there again");
        }
        let timeout = environment::timeout()?;
        let config = Agent::config_builder()
            .user_agent(concat!("outcore/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .tls_config(tls())
            .http_status_as_error(false)
            // Each hop has its own proxy, and its own right to the token.
            .max_redirects(0)
            .max_idle_connections_per_host(CONNECTIONS)
            .max_idle_connections(2 * CONNECTIONS)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Ok(Self {
            agent: config.build().into(),
            endpoint,
            id,
            token,
            frontend,
            has_been_answered: AtomicBool::new(false),
            pause: Mutex::new(Pause { until: Instant::now(), is_cancelled: false }),
            cancellation: Condvar::new(),
        })
    }

    /// The hub's address for `path`, in which only `/` has a meaning.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("a web address has a path").pop_if_empty().extend(path.split('/'));
        url
    }

    /// The hub, for messages.
    pub fn hub(&self) -> String {
        shown(&self.endpoint)
    }

    /// Repeats `attempt` while it fails in ways that may pass.
    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut backoff = Backoff::default();
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Transient(failure)) => self.hold_back(backoff.after(&failure)?, &failure),
                Err(Failure::Fatal(error)) => return Err(error),
            }
        }
    }

    fn hold_back(&self, wait: Duration, failure: &Transient) {
        let now = Instant::now();
        let mut pause = self.pause.lock().unwrap();
        if pause.until <= now && wait >= NOTED_WAIT && !pause.is_cancelled {
            self.frontend.note(&format!("{}; trying again in {} s", failure.cause, wait.as_secs()));
        }
        pause.until = pause.until.max(now + wait);
    }

    fn wait_out_pause(&self) -> Result<()> {
        let mut pause = self.pause.lock().unwrap();
        while let Some(wait) = pause.until.checked_duration_since(Instant::now()).filter(|_| !pause.is_cancelled) {
            pause = self.cancellation.wait_timeout(pause, wait).unwrap().0;
        }
        ensure!(!pause.is_cancelled, "the download was cancelled");
        Ok(())
    }

    /// Ends all requests and waits, in every thread and for good.
    pub fn cancel(&self) {
        self.pause.lock().unwrap().is_cancelled = true;
        self.cancellation.notify_all();
        self.agent.clone().shutdown();
    }

    /// One try, with its redirects.
    pub fn send(&self, url: &Url, request: &Request) -> Result<Response, Failure> {
        self.wait_out_pause()?;
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let proxy = proxy::choose(&url, setting)?;
            let response = self.send_hop(&url, request, proxy.as_ref())?;
            let is_told = matches!(request, Request::Head) && header(&response, COMMIT_HEADER).is_some();
            let status = response.status();
            if status.is_success() || (status.is_redirection() && is_told) {
                return Ok(response);
            }
            let location = header(&response, "location").filter(|_| status.is_redirection());
            match location.and_then(|location| url.join(location).ok()).filter(is_web) {
                Some(next) => url = next,
                None => return Err(self.refused(&url, &response, proxy.as_ref())),
            }
        }
        Err(anyhow!("{} redirects more than {MAX_REDIRECTS} times\n  check HF_ENDPOINT", self.hub()).into())
    }

    fn send_hop(&self, url: &Url, request: &Request, proxy: Option<&Proxy>) -> Result<Response, Failure> {
        let mut builder = match request {
            Request::Head => self.agent.head(url.as_str()),
            Request::Get => self.agent.get(url.as_str()),
            Request::Range(Range { start, end }) => {
                self.agent.get(url.as_str()).header("range", format!("bytes={start}-{}", end - 1))
            }
        };
        if let Some(token) = self.token.as_ref().filter(|_| is_same_server(&self.endpoint, url)) {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.secret)).expect("the token is printable");
            value.set_sensitive(true);
            builder = builder.header("authorization", value);
        }
        let response = builder.config().proxy(proxy.map(|proxy| proxy.settings.clone())).build().call();
        let response = response.map_err(|error| self.broken(&route(url, proxy), error))?;
        self.has_been_answered.store(true, Relaxed);
        Ok(response)
    }

    /// The failure of a connection to `server`.
    pub fn broken(&self, server: &str, error: ureq::Error) -> Failure {
        use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Rustls};
        const CHECK_NETWORK: &str = "check the network, HF_ENDPOINT and the proxy variables";

        let tls_error = match &error {
            Rustls(error) => Some(error),
            Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        if let Some(error @ rustls::Error::InvalidCertificate(_)) = tls_error {
            let way_out = "if your network has its own certificate authority, name its PEM file in SSL_CERT_FILE";
            return anyhow!("{server} is not trusted: {error}\n  {way_out}").into();
        }
        let is_cut = |kind: ErrorKind| {
            use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
            [BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof].contains(&kind)
        };
        let is_unreachable = match &error {
            HostNotFound | ConnectionFailed | ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => true,
            Io(error) => !is_cut(error.kind()),
            ureq::Error::Timeout(_) => {
                let way_out = "try again later, or allow a slow server more seconds in HF_HUB_DOWNLOAD_TIMEOUT";
                return Failure::transient(format!("{server} has stalled"), way_out);
            }
            // ureq gives the proxy's status only as text.
            ConnectProxyFailed(reason) if reason.contains("responded 4") && !reason.contains("429") => {
                return anyhow!("{server} cannot be reached: {reason}\n  {}", refusal::CHECK_PROXY).into();
            }
            _ => false,
        };
        match is_unreachable {
            true if !self.has_been_answered.load(Relaxed) => {
                anyhow!("{server} cannot be reached: {error}\n  {CHECK_NETWORK}").into()
            }
            true => Failure::transient(format!("{server} cannot be reached: {error}"), CHECK_NETWORK),
            false => Failure::transient(format!("the connection to {server} broke: {error}"), CHECK_NETWORK),
        }
    }

    /// The failure that an answer other than success stands for.
    fn refused(&self, url: &Url, response: &Response, proxy: Option<&Proxy>) -> Failure {
        let status = response.status();
        let cause = format!("{} answered HTTP {}", route(url, proxy), status.as_u16());
        if status.is_server_error() || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status) {
            let way_out = match self.token {
                None if status == StatusCode::TOO_MANY_REQUESTS => {
                    "try again later, or set HF_TOKEN for a higher limit"
                }
                _ => "try again later",
            };
            let asked_wait = retry::asked_wait(response.headers(), SystemTime::now());
            return Failure::Transient(Transient { cause, way_out: way_out.into(), asked_wait });
        }
        let refusal = refusal::Refusal {
            cause,
            response,
            id: &self.id,
            page: shown(&self.url(&self.id)),
            token: self.token.as_ref(),
            is_from_hub: is_same_server(&self.endpoint, url),
        };
        refusal.explain().into()
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Trusts the authorities that `SSL_CERT_FILE` and `SSL_CERT_DIR` name, or else the system's.
fn tls() -> TlsConfig {
    let authorities = rustls_native_certs::load_native_certs().certs;
    let authorities = authorities.iter().map(|authority| Certificate::from_der(authority).to_owned());
    #[allow(deprecated, reason = "the other provider, which is post-quantum, is a large C library to build")]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::Specific(Arc::new(authorities.collect())))
        .build()
}

fn is_web(url: &Url) -> bool {
    ["http", "https"].contains(&url.scheme())
}

/// Whether `url` has the endpoint's scheme, host and port, or is its plain move to HTTPS.
fn is_same_server(endpoint: &Url, url: &Url) -> bool {
    let is_upgrade =
        url.scheme() == "https" && url.host() == endpoint.host() && url.port().or(endpoint.port()).is_none();
    url.origin() == endpoint.origin() || is_upgrade
}

/// An address without its password and its query, which may be a signature.
fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

/// A server and the way to it, for messages.
fn route(url: &Url, proxy: Option<&Proxy>) -> String {
    let server = url.origin().ascii_serialization();
    proxy.map_or(server.clone(), |proxy| format!("{server} (through the proxy in {})", proxy.variable))
}

#[cfg(test)]
mod tests {
    use super::{Url, is_same_server};

    #[test]
    fn the_token_is_for_one_scheme_host_and_port() {
        let is_same = |endpoint, url| is_same_server(&Url::parse(endpoint).unwrap(), &Url::parse(url).unwrap());
        assert!(is_same("https://hub.example/mirror", "https://HUB.example:443/other"));
        assert!(is_same("http://hub.example", "https://hub.example"));
        for other in ["http://hub.example", "https://hub.example:8443", "https://cdn.hub.example"] {
            assert!(!is_same("https://hub.example", other), "{other}");
        }
    }
}
