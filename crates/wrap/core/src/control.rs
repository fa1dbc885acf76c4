//! Requests to a wrapped process: one line over its socket. The answer is one word, or why the request failed.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process;
use std::time::Duration;

use outcore_system::Bytes;

use crate::RecordFolder;

const GREETING: &[u8; 1] = b"+";
const DONE: &str = "done";
const LONGEST_REQUEST: u64 = 64;
/// The greeting comes after the last request has been carried out, which may itself wait for the card.
const SLOWEST_GREETING: Duration = Duration::from_secs(30);
const SLOWEST_REQUEST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlRequest {
    Sleep,
    Wake,
    Cap(Bytes),
}

impl ControlRequest {
    /// Returns when the request has been carried out. A refusal is an error of the kind `Other`, and silence `WouldBlock`.
    pub fn send(self, folder: &RecordFolder, pid: u32) -> io::Result<()> {
        let mut stream = UnixStream::connect(folder.socket(pid))?;
        let line = match self {
            Self::Sleep => "sleep\n".into(),
            Self::Wake => "wake\n".into(),
            Self::Cap(size) => format!("cap {}\n", size.0),
        };
        // A process that was stopped must not find the request when it goes on.
        stream.set_read_timeout(Some(SLOWEST_GREETING))?;
        stream.read_exact(&mut [0])?;
        stream.set_read_timeout(None)?;
        stream.write_all(line.as_bytes())?;
        match io::read_to_string(stream)?.as_str() {
            DONE => Ok(()),
            "" => Err(io::ErrorKind::UnexpectedEof.into()),
            refusal => Err(io::Error::other(refusal)),
        }
    }

    fn receive(mut stream: &UnixStream) -> Option<Self> {
        stream.write_all(GREETING).ok()?;
        stream.set_read_timeout(Some(SLOWEST_REQUEST)).ok()?;
        match BufReader::new(stream.take(LONGEST_REQUEST)).lines().next()?.ok()?.as_str() {
            "sleep" => Some(Self::Sleep),
            "wake" => Some(Self::Wake),
            line => line.strip_prefix("cap ")?.parse().ok().map(Self::Cap),
        }
    }
}

/// Opens this process's socket.
pub fn listen(folder: &RecordFolder) -> io::Result<UnixListener> {
    let path = folder.socket(process::id());
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Answers requests one at a time. It returns only if the program closes the socket.
pub fn serve<E: Display>(listener: &UnixListener, handle: impl Fn(ControlRequest) -> Result<(), E>) {
    for mut stream in listener.incoming().map_while(io::Result::ok) {
        if let Some(request) = ControlRequest::receive(&stream) {
            let answer = handle(request).map_or_else(|error| error.to_string(), |()| DONE.into());
            stream.write_all(answer.as_bytes()).ok();
        }
    }
}
