"""Proxies by curl's rules, a network's own certificate authority, and where the token goes."""

import base64
import os
import ssl
import subprocess
from pathlib import Path

import pytest
from mocks import Proxy, SocksHandler
from user import gguf, ggufs


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A folder with the authority's `ca.pem`, and the certificate that it gave the servers."""
    folder = tmp_path_factory.mktemp("authority")
    request = [Path(os.environ["OUTCORE_TEST_PYTHON"]).with_name("openssl"), "req", "-x509", "-noenc"]
    request += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    server = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    server += " -addext subjectAltName=DNS:localhost,IP:127.0.0.1"
    for name, more in [("ca", ""), ("server", server)]:
        own = f"-subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        subprocess.run(request + own.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(params=["http", "https"])
def scheme(request):
    return request.param


@pytest.fixture
def tls(scheme, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority / "server.pem", authority / "server.key")
    return context if scheme == "https" else None


@pytest.fixture(autouse=True)
def published(hub, user, authority):
    """The hub is 127.0.0.1, and its storage is localhost. The token must reach only the first."""
    hub.publish(ggufs("m-Q8_0.gguf"))
    hub.accounts = hub.readers = {"own-secret"}
    user.variables |= {"HF_TOKEN": "own-secret", "SSL_CERT_FILE": authority / "ca.pem"}


@pytest.fixture
def proxy(hub):
    proxy = Proxy(hub)
    yield proxy
    proxy.close()


@pytest.mark.parametrize(
    ("variables", "through"),
    [
        ({"{scheme}_proxy": "{url}"}, ["hub", "storage"]),
        ({"{SCHEME}_PROXY": "{address}"}, ["hub", "storage"]),
        ({"ALL_PROXY": "{url}", "{scheme}_proxy": ""}, ["hub", "storage"]),
        ({"{other}_proxy": "{url}"}, []),
        ({"all_proxy": "{url}", "NO_PROXY": "*"}, []),
        ({"all_proxy": "{url}", "NO_PROXY": "other.test, .LOCALHOST"}, ["hub"]),
        ({"all_proxy": "{url}", "no_proxy": "127.0.0.0/8,host", "NO_PROXY": "*"}, ["storage"]),
    ],
)
def test_each_hop_takes_the_proxy_that_the_variables_give_it(hub, user, proxy, scheme, variables, through):
    words = {"scheme": scheme, "SCHEME": scheme.upper(), "other": "https" if scheme == "http" else "http"}
    variables = {name.format(**words): value.format(**vars(proxy)) for name, value in variables.items()}
    assert user.pull(**variables).read_bytes() == gguf("m-Q8_0.gguf")
    assert proxy.reached() == {{"hub": hub, "storage": hub.storage}[server].address for server in through}


def test_a_socks_proxy_serves_too(hub, user, proxy):
    proxy.RequestHandlerClass = SocksHandler
    assert user.pull(ALL_PROXY=f"socks5h://{proxy.address}").read_bytes() == gguf("m-Q8_0.gguf")
    assert proxy.reached() == {hub.address, hub.storage.address}


def test_a_proxy_gets_its_password_and_nobody_else_does(hub, user, proxy):
    proxy.credentials = "Basic " + base64.b64encode(b"me:p@ss-secret").decode()
    error = user.error("pull", "owner/tiny", all_proxy=f"http://me:wrong-secret@{proxy.address}")
    assert "407" in error and "all_proxy" in error and "secret" not in error
    assert "all_proxy is not" in user.error("pull", "owner/tiny", all_proxy="gopher://me:secret@localhost")
    user.pull(all_proxy=f"http://me:p%40ss-secret@{proxy.address}", no_proxy="localhost")
    assert not any("Proxy-Authorization" in request.headers for request in hub.requests + hub.storage.requests)


def test_the_token_follows_a_redirect_only_within_the_hub(hub, user):
    hub.storage.url = hub.storage.url.replace("localhost", "127.0.0.1")
    user.run("pull", "owner/old-name")
    assert hub.storage.requests and not any("Authorization" in request.headers for request in hub.storage.requests)


@pytest.mark.parametrize("scheme", ["https"])
def test_an_authority_is_trusted_only_where_it_is_named(user, authority, tmp_path):
    error = user.error("pull", "owner/tiny", SSL_CERT_FILE=None)
    assert "is not trusted" in error and "SSL_CERT_FILE" in error
    (store := tmp_path / "store").mkdir()
    (store / "0123abcd.0").symlink_to(authority / "ca.pem")
    user.pull(SSL_CERT_FILE=None, SSL_CERT_DIR=store)
