//! Orders to a wrapped process: one line over its socket. The answer is one word, or why the order failed.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process;
use std::time::Duration;

use outcore_system::Bytes;

use crate::Folder;

const GREETING: &[u8; 1] = b"+";
const DONE: &str = "done";
const LONGEST_ORDER: u64 = 64;
/// It follows the last order, which may itself wait for the card.
const SLOWEST_GREETING: Duration = Duration::from_secs(30);
const SLOWEST_ORDER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Sleep,
    Wake,
    Cap(Bytes),
}

impl Order {
    /// Returns when it has been carried out. A refusal is an error of the kind `Other`, and silence `WouldBlock`.
    pub fn send(self, folder: &Folder, pid: u32) -> io::Result<()> {
        let mut stream = UnixStream::connect(folder.socket(pid))?;
        let line = match self {
            Self::Sleep => "sleep\n".into(),
            Self::Wake => "wake\n".into(),
            Self::Cap(size) => format!("cap {}\n", size.0),
        };
        // A process that was stopped must not find the order when it goes on.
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
        stream.set_read_timeout(Some(SLOWEST_ORDER)).ok()?;
        match BufReader::new(stream.take(LONGEST_ORDER)).lines().next()?.ok()?.as_str() {
            "sleep" => Some(Self::Sleep),
            "wake" => Some(Self::Wake),
            line => line.strip_prefix("cap ")?.parse().ok().map(Self::Cap),
        }
    }
}

/// Opens this process's socket.
pub fn listen(folder: &Folder) -> io::Result<UnixListener> {
    let path = folder.socket(process::id());
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Answers orders one at a time. It returns only if the program closes the socket.
pub fn serve<E: Display>(listener: &UnixListener, obey: impl Fn(Order) -> Result<(), E>) {
    for mut stream in listener.incoming().map_while(io::Result::ok) {
        if let Some(order) = Order::receive(&stream) {
            let answer = obey(order).map_or_else(|error| error.to_string(), |()| DONE.into());
            stream.write_all(answer.as_bytes()).ok();
        }
    }
}
