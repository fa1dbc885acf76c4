//! Which failures are tried again, and how long after.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use ureq::http::HeaderMap;

/// The most retries in a row. The waits between them add up to 24 seconds.
const MAX_RETRIES: u32 = 7;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// The longest wait that a server may ask for. The hub counts requests over five minutes.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(600);

pub enum Failure {
    /// Another try may succeed.
    Transient(Transient),
    Fatal(anyhow::Error),
}

pub struct Transient {
    pub cause: String,
    /// What to do if it lasts.
    pub way_out: String,
    pub asked_wait: Option<Duration>,
}

impl Failure {
    pub fn transient(cause: impl Into<String>, way_out: impl Into<String>) -> Self {
        Self::Transient(Transient { cause: cause.into(), way_out: way_out.into(), asked_wait: None })
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

/// Counts one piece of work's failures in a row.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    /// How long to wait before the next try, or the error to give up with.
    pub fn after(&mut self, Transient { cause, way_out, asked_wait }: &Transient) -> Result<Duration> {
        let own_wait = LONGEST_WAIT.min(FIRST_WAIT * 2_u32.pow(self.failures));
        self.failures += 1;
        match *asked_wait {
            Some(wait) if wait > LONGEST_ASKED_WAIT => {
                bail!("{cause}, and asks for a wait of {} minutes\n  {way_out}", wait.as_secs().div_ceil(60))
            }
            _ if self.failures > MAX_RETRIES => bail!("{cause} ({} tries)\n  {way_out}", self.failures),
            asked => Ok(asked.unwrap_or(own_wait)),
        }
    }
}

/// The wait that a response asks for: `Retry-After` in seconds or as a date, or the hub's `RateLimit: "api";r=0;t=55`.
pub fn asked_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text: &str| Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    let retry_after = header("retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    retry_after.or_else(|| {
        let limit = header("ratelimit")?;
        let field = |name: &str| limit.split([';', ',']).find_map(|field| field.trim().strip_prefix(name));
        field("t=").and_then(seconds).filter(|_| field("r=") == Some("0"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_until_it_gives_up() {
        let failure = Transient { cause: "cut".into(), way_out: "later".into(), asked_wait: None };
        let mut backoff = Backoff::default();
        let waits: Vec<u128> =
            std::iter::from_fn(|| backoff.after(&failure).ok()).map(|wait| wait.as_millis()).collect();
        assert_eq!(waits, [250, 500, 1000, 2000, 4000, 8000, 8000]);
    }

    #[test]
    fn a_server_asks_for_a_wait_in_three_ways() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        let asked = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            asked_wait(&headers, now).map(|wait| wait.as_secs())
        };
        assert_eq!(asked("retry-after", "120"), Some(120));
        assert_eq!(asked("retry-after", "Sun, 06 Nov 1994 08:50:07 GMT"), Some(30));
        assert_eq!(asked("retry-after", "Sun, 06 Nov 1994 08:00:00 GMT"), Some(0));
        assert_eq!(asked("ratelimit", "\"resolvers\";r=0;t=55"), Some(55));
        assert_eq!([asked("ratelimit", "\"api\";r=3;t=55"), asked("retry-after", "soon")], [None, None]);
    }
}
