//! What a server needs of sockets beyond the standard library.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::io;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Listens on the first of `addresses` that is free.
pub fn listen(addresses: impl ToSocketAddrs) -> io::Result<TcpListener> {
    TcpListener::bind(addresses)
}

/// Raises the limit on open files as far as it goes. Each connection is one, and the usual 1,024 are soon reached.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// Makes the system close an accepted connection whose peer has taken none of the waiting bytes for so long.
pub fn set_send_timeout(listener: &TcpListener, timeout: Duration) -> io::Result<()> {
    let milliseconds = c_uint::try_from(timeout.as_millis()).unwrap_or(c_uint::MAX);
    let value = (&raw const milliseconds).cast();
    let length = size_of::<c_uint>() as libc::socklen_t;
    // SAFETY: the socket is open, and the option's value is an unsigned int, which outlives the call.
    match unsafe { libc::setsockopt(listener.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, value, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
