//! What a server needs of sockets beyond the standard library.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// Windows takes a backlog above 200 only as its negative, which is `SOMAXCONN_HINT`.
const BACKLOG: i32 = -4096;

/// Listens on the first of `addresses` that is free. Windows refuses connections beyond the backlog, and keeps the one
/// that a socket was first given, so it starts with a long one.
pub fn listen(addresses: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let listen_on = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    };
    let none = Err(ErrorKind::AddrNotAvailable.into());
    addresses.to_socket_addrs()?.fold(none, |listener, address| listener.or_else(|_| listen_on(address)))
}

/// Windows has no limit on open sockets to raise.
pub fn allow_many_connections() {}

/// Windows closes a connection whose peer has gone by itself, after five retransmissions. It has no option for a peer that
/// answers and takes nothing, so the caller must also time its writes.
pub fn set_send_timeout(_listener: &TcpListener, _timeout: Duration) -> io::Result<()> {
    Ok(())
}
