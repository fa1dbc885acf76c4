"""Stand-ins for the Hugging Face hub, its storage and a proxy, all on the loopback interface."""

import contextlib
import functools
import hashlib
import http.client
import json
import re
import select
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler
from urllib.parse import parse_qs, quote, unquote, urlsplit

FILES_A_PAGE = 3


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    time: float


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    # Only so many bytes of the body are sent.
    cut: int | None = None
    # After them the connection stays open, and silent.
    stalls: bool = False


@dataclass(frozen=True)
class Huge:
    """A file too large to hold. After its start it is all ones."""

    start: bytes
    size: int

    def __len__(self):
        return self.size

    def __getitem__(self, part):
        return self.start[part].ljust(part.stop - part.start, b"\1")


@functools.cache
def sha256(contents):
    return hashlib.sha256(contents.start if isinstance(contents, Huge) else contents).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        server = self.server
        request = Request(self.command, self.path, self.headers, time.monotonic())
        server.requests.append(request)
        reply = server.fault(request, server.answer(request, self.connection))
        if reply is None:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut])
        if reply.stalls:
            self.rfile.read(1)
        self.close_connection = reply.cut is not None

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, host, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.address = f"{host}:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.requests = []
        # Gives the reply to send in place of the right one, or None to hang up.
        self.fault = lambda request, reply: reply
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fail(self, times, change, when=lambda request: True):
        """Has `change` alter the replies to the next requests for which `when` holds."""
        left = iter(range(times))
        self.fault = lambda request, reply: change(reply) if when(request) and next(left, -1) >= 0 else reply

    def close(self):
        self.shutdown()
        self.server_close()


def asked_range(request):
    """The first byte and the end, which is None if it is open."""
    found = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
    return int(found[1]), int(found[2]) + 1 if found[2] else None


class Storage(Server):
    """Where the hub redirects for large files. It is another host, so it must never see the token."""

    def __init__(self, tls):
        super().__init__("localhost", tls)
        self.blobs = {}
        self.serves_ranges = True
        # As the hub does from 50 GB on, it refuses to send more at once.
        self.most_at_once = 64 << 20

    def answer(self, request, _):
        return self.send(request, self.blobs[urlsplit(request.path).path.split("/")[1]])

    def send(self, request, contents):
        size, is_range = len(contents), self.serves_ranges and "Range" in request.headers
        start, end = asked_range(request) if is_range else (0, None)
        if (end or size) - start > self.most_at_once or (end is None and size > self.most_at_once):
            return Reply(400, {})
        end = min(end or size, size)
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if is_range else {}
        return Reply(206 if is_range else 200, headers, contents[start:end])

    def asked(self):
        """The file's path, first byte and end of each request since the last call."""
        requests, self.requests = self.requests, []
        return [(unquote(request.path.split("?")[1]), *asked_range(request)) for request in requests]


class Hub(Server):
    """Serves `owner/tiny` as huggingface_hub expects it. As on some mirrors, only a file tells the newest commit."""

    def __init__(self, tls=None):
        super().__init__("127.0.0.1", tls)
        self.storage = Storage(tls)
        self.commits, self.refs = {}, {}
        # The tokens that the hub knows, and those that may read the repository. None is everybody.
        self.accounts, self.readers = set(), None
        self.is_gated = False

    def publish(self, files, ref="main"):
        self.storage.blobs |= {sha256(contents): contents for contents in files.values()}
        self.refs[ref] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[self.refs[ref]] = dict(files)

    def answer(self, request, _):
        url = urlsplit(request.path)
        path = unquote(url.path)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        may_read = self.readers is None or token in self.readers
        if token and token not in self.accounts:
            return Reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if "owner/old-name/" in path:
            return Reply(307, {"Location": request.path.replace("old-name", "tiny")})
        found = re.fullmatch(r"/(api/models/)?owner/tiny/(?:tree|resolve|revision)/([^/]+)/?(.*)", path)
        if not found or not (may_read or self.is_gated):
            return Reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        commit = self.refs.get(found[2], found[2])
        if "/revision/" in path:
            return Reply(200, {}, json.dumps({"id": "owner/tiny", "sha": commit}).encode())
        if found[1]:
            return self.page(self.commits[commit], int(parse_qs(url.query).get("cursor", [0])[0]), url.path)
        if not may_read:
            message = "Your request to access model owner/tiny is awaiting a review from the repo authors."
            return Reply(403 if token else 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": message})
        return self.file(request, commit, found[3])

    def page(self, files, start, path):
        listing = [{"type": "directory", "path": "folder", "size": 0, "oid": "0"}]
        listing += [self.entry(name, contents) for name, contents in files.items()]
        end = start + FILES_A_PAGE
        link = {"Link": f'<{self.url}{path}?recursive=true&cursor={end}>; rel="next"'} if end < len(listing) else {}
        return Reply(200, link, json.dumps(listing[start:end]).encode())

    def entry(self, path, contents):
        entry = {"type": "file", "path": path, "size": len(contents), "oid": sha256(contents)[:40]}
        lfs = {"oid": "*" * 64 if self.is_gated else sha256(contents), "size": len(contents), "pointerSize": 134}
        return entry | ({"lfs": lfs} if is_large(path) else {})

    def file(self, request, commit, path):
        contents = self.commits[commit].get(path)
        if contents is None:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if is_large(path):
            linked = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{sha256(contents)}"', "X-Linked-Size": len(contents)}
            return Reply(302, linked | {"Location": f"{self.storage.url}/{sha256(contents)}?{quote(path)}"})
        reply = self.storage.send(request, contents)
        reply.headers |= {"X-Repo-Commit": commit, "ETag": f'"{sha256(contents)[:40]}"'}
        return reply

    def close(self):
        self.storage.close()
        super().close()


def is_large(path):
    return path.endswith((".gguf", ".safetensors", ".onnx", ".model"))


class Proxy(Server):
    """Forwards and tunnels, but only to the hub and its storage."""

    def __init__(self, hub, credentials=None):
        super().__init__("127.0.0.1")
        self.ports = {server.address: server.server_port for server in [hub, hub.storage]}
        self.credentials = credentials

    def reached(self):
        return {target(request) for request in self.requests}

    def answer(self, request, client):
        if request.headers.get("Proxy-Authorization") != self.credentials:
            return Reply(407, {})
        port = self.ports[target(request)]
        if request.method == "CONNECT":
            return tunnel(client, port, b"HTTP/1.1 200 OK\r\n\r\n")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            headers = {name: value for name, value in request.headers.items() if name.lower() != "proxy-authorization"}
            connection.request(request.method, request.path.split(target(request), 1)[1], headers=headers)
            response = connection.getresponse()
            return Reply(response.status, dict(response.headers), response.read())


class SocksHandler(StreamRequestHandler):
    """Makes a `Proxy` speak SOCKS5, with no password."""

    def handle(self):
        read = self.rfile.read
        read(read(2)[1])
        self.wfile.write(b"\5\0")
        host = socket.inet_ntoa(read(4)) if read(4)[3] == 1 else read(read(1)[0]).decode()
        address = f"{host}:{int.from_bytes(read(2))}"
        self.server.requests.append(Request("CONNECT", address, {}, time.monotonic()))
        with contextlib.suppress(OSError):
            tunnel(self.connection, self.server.ports[address], b"\5\0\0\1" + bytes(6))


def target(request):
    return request.path if request.method == "CONNECT" else urlsplit(request.path).netloc


def tunnel(client, port, greeting):
    with socket.create_connection(("127.0.0.1", port)) as server:
        client.sendall(greeting)
        while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
            (server if source is client else client).sendall(data)
