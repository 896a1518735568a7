"""Reaching a server: names, TLS, keys, proxies and path prefixes."""

import gc
import logging
import socket
import ssl
import warnings
from dataclasses import replace

import pytest
import trustme

from sglscope.common.errors import InputError
from sglscope.common.proxies import proxy_for
from sglscope.config.settings import Settings
from sglscope.model.targets import parse_target
from sglscope.watching.collector import Collector
from tests.collectors.stores import reaches, wait_for_polls
from tests.support.faults import dripping, half_open, healthy
from tests.support.scripted_server import tunnel_to
from tests.support.waiting import wait_for

KEY = "sk-planted-key"


@pytest.fixture
def serve_tls(serve, tmp_path):
    def serve_tls(name="127.0.0.1"):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        return serve({"/v1/loads": healthy()}, tls=context), tmp_path / "ca.pem"

    return serve_tls


@pytest.mark.parametrize(
    ("code", "detail"), [(socket.EAI_NONAME, "DNS does not know"), (socket.EAI_AGAIN, "DNS gave no answer")]
)
def test_a_failed_look_up_says_why(watch, monkeypatch, code, detail):
    def fail(*_, **__):
        raise socket.gaierror(code, "failed")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert reaches(watch("localhost:1"), "unreachable", detail).last_reply is None


def test_a_custom_authority_is_trusted(serve_tls, watch):
    server, ca_file = serve_tls()
    assert reaches(watch(server.url, ca_file=ca_file), "up").source == "/v1/loads"


def test_polls_share_their_connections(serve, watch):
    ports, answer = set(), healthy()
    server = serve({"/v1/loads": lambda peer: (ports.add(peer.client_address[1]), answer(peer))})
    wait_for_polls(watch(server.url), 12)
    assert len(ports) <= 4  # the other routes borrow one now and then


def test_an_unknown_authority_gets_no_key(serve_tls, watch):
    server, _ = serve_tls()
    reaches(watch(server.url, api_key=KEY), "unreachable", "--ca-file")
    assert server.requests == []


def test_a_certificate_for_another_name_is_refused(serve_tls, watch):
    server, ca_file = serve_tls("another.invalid")
    assert "mismatch" in str(reaches(watch(server.url, ca_file=ca_file), "unreachable").detail)


@pytest.mark.parametrize("hang", [half_open, dripping])
def test_stopping_while_a_tls_server_hangs_leaves_no_socket_open(serve_tls, hang):
    server, ca_file = serve_tls()
    server.routes["/v1/loads"] = hang
    with Collector(Settings((replace(parse_target(server.url), ca_file=ca_file),), timeout_s=60)):
        wait_for(lambda: server.calls("/v1/loads"))
    with warnings.catch_warnings(record=True, action="always") as unclosed:
        gc.collect()
    assert [str(warning.message) for warning in unclosed] == []


def test_http_to_a_tls_port_suggests_https(serve_tls, watch):
    server, _ = serve_tls()
    assert "use https://" in str(reaches(watch(f"127.0.0.1:{server.port}"), "unreachable").detail)


def test_https_to_a_plain_port_suggests_http(serve, watch):
    url = serve().url.replace("http:", "https:")
    assert "use http://" in str(reaches(watch(url), "unreachable").detail)


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("text", "no PEM certificate")])
def test_a_bad_ca_file_is_the_users_error(watch, tmp_path, content, cause):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    with pytest.raises(InputError, match=cause):
        watch("https://127.0.0.1:1", ca_file=tmp_path / "ca.pem")


@pytest.mark.parametrize(
    ("key", "cure"),
    [
        (None, "needs a key"),
        ("", "needs a key"),
        ("wrong", "not accepted"),
        ("wröng", "not accepted"),
        ("two\nlines", "line break"),
        ("bell\x07", "unprintable"),
    ],
)
def test_a_missing_or_wrong_key_names_the_cure(simulate, watch, key, cure):
    assert cure in str(
        reaches(watch(simulate(api_key=KEY).servers[0].url, api_key=key), "unauthorized").detail
    )


def test_the_key_opens_the_server_and_is_kept_nowhere(simulate, watch, caplog):
    caplog.set_level(logging.DEBUG)
    store = watch(simulate(api_key=KEY, release="0.5.20").servers[0].url, api_key=KEY + "\n")
    wait_for(lambda: store.target("a").settings)
    assert KEY not in f"{store.targets()} {store.events()} {caplog.text}"


def test_a_path_prefix_and_a_login_are_used_for_every_route(serve, watch):
    server = serve({"/llm/v1/loads": healthy()})
    store = watch(f"http://me:p%40ss@127.0.0.1:{server.port}/llm/v1/")
    wait_for(lambda: server.calls("/llm/metrics") and server.calls("/llm/server_info"))
    assert {request.headers["Authorization"] for request in server.requests} == {"Basic bWU6cEBzcw=="}
    assert store.target("a").url == f"{server.url}/llm"


def test_loopback_is_not_asked_of_a_proxy(serve, watch, monkeypatch):
    proxy, server = serve(), serve({"/v1/loads": healthy()})
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    wait_for_polls(watch(server.url), 1)
    assert (server.calls("/v1/loads") > 0, proxy.requests) == (True, [])


@pytest.fixture
def use_proxy(monkeypatch):
    def use_proxy(url, bypass=""):
        for scheme in ("http", "https", "all"):
            monkeypatch.setenv(f"{scheme}_proxy", url)
        monkeypatch.setenv("no_proxy", bypass)

    return use_proxy


def test_another_host_is_asked_of_the_proxy_with_its_login(serve, watch, use_proxy):
    proxy = serve({"http://gpu.invalid:30000/v1/loads": healthy()})
    use_proxy(f"me:p%40ss@127.0.0.1:{proxy.port}")
    reaches(watch("gpu.invalid:30000", api_key=KEY), "up")
    headers = proxy.requests[0].headers
    assert (headers["Proxy-Authorization"], headers["Authorization"]) == (
        "Basic bWU6cEBzcw==",
        f"Bearer {KEY}",
    )


def test_https_goes_through_a_tunnel_and_each_end_sees_only_its_own_secret(
    serve, serve_tls, watch, use_proxy
):
    server, ca_file = serve_tls("gpu.invalid")
    proxy = serve({"gpu.invalid:443": tunnel_to(server)})
    use_proxy(f"me:p%40ss@127.0.0.1:{proxy.port}")
    reaches(watch("https://gpu.invalid", api_key=KEY, ca_file=ca_file), "up")
    at_proxy, at_server = proxy.requests[0].headers, server.requests[0].headers
    assert (at_proxy["Proxy-Authorization"], at_proxy.get("Authorization")) == ("Basic bWU6cEBzcw==", None)
    assert (at_server.get("Proxy-Authorization"), at_server["Authorization"]) == (None, f"Bearer {KEY}")


@pytest.mark.parametrize(
    ("address", "is_up"),
    [
        ("http://me:secret@127.0.0.1:{}", False),
        ("http://me:secret@127.0.0.1:{}", True),  # it refuses CONNECT
        ("socks5://me:secret@127.0.0.1:{}", True),
        ("http://me:secret@127.0.0.1:{}x", True),
        ("http://me:secretř@127.0.0.1:{}", True),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(
    serve, watch, use_proxy, caplog, address, is_up
):
    proxy = serve()
    if not is_up:
        proxy.stop()
    use_proxy(address.format(proxy.port))
    info = reaches(watch("https://gpu.invalid"), "unreachable", "The proxy")
    assert "secret" not in str(info.detail) + caplog.text


@pytest.mark.parametrize(
    ("bypass", "direct"),
    [("*", True), ("a, .invalid", True), ("GPU.invalid:30000", True), ("gpu.invalid:1,pu.invalid", False)],
)
def test_no_proxy_is_obeyed(use_proxy, bypass, direct):
    use_proxy("http://127.0.0.1:1", bypass)
    assert proxy_for("http://gpu.invalid:30000/llm") == (None if direct else "http://127.0.0.1:1")


def test_a_handshake_that_is_given_up_closes_its_socket(resources):
    silent = resources.enter_context(socket.create_server(("127.0.0.1", 0)))
    silent.settimeout(20)
    with Collector(Settings((parse_target(f"https://127.0.0.1:{silent.getsockname()[1]}"),), timeout_s=60)):
        peer = resources.enter_context(silent.accept()[0])
        peer.settimeout(20)
        assert peer.recv(65_536)
    assert peer.recv(65_536) == b""
    gc.collect()  # a socket that was left to the garbage collector warns, which is an error


def test_an_address_that_cannot_be_sent_is_named_and_crashes_nothing(serve, watch):
    server = serve()
    store = watch(server.url, url=f"{server.url}/\x01")
    reaches(store, "unreachable", "not a valid address")
    assert store.origin.problems == ()
