import re

import pytest

from sglscope.common.errors import InputError
from sglscope.common.proxies import proxy_for
from sglscope.model.targets import Target
from sglscope.sources.probe import program_at
from sglscope.sources.prometheus import open_prometheus
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for


@pytest.fixture
def proxy(enter, monkeypatch):
    proxy = enter(ScriptedServer())
    monkeypatch.setenv("http_proxy", proxy.url)
    return proxy


@pytest.mark.parametrize(
    ("bypass", "host", "direct"),
    [
        ("a, 192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.9/24", "192.0.2.7", True),
        ("192.0.2.0/30", "192.0.2.7", False),
        ("192.0.2.7:30000", "192.0.2.7", True),
        ("2001:db8::/32", "[2001:db8::7]", True),
        ("[2001:db8::]/32", "[2001:db8::7]", True),
        ("2001:DB8:0:0::7", "[2001:db8::7]", True),
        ("[2001:db8::7]", "[2001:db8::7]", True),
        ("[2001:db8::7]:30000", "[2001:db8::7]", True),
        ("[2001:db8::7]:1", "[2001:db8::7:1]", False),
        ("2001:db8:1::/48,0.0.0.0/0", "[2001:db8::7]", False),
        ("::/0,192.0.2.0/99,/,[,", "192.0.2.7", False),
        ("0.0.0.0/0", "gpu.invalid", False),
        ("a,*", "gpu.invalid", True),
        ("http://gpu.invalid", "gpu.invalid", True),
    ],
)
def test_what_no_proxy_covers(proxy, monkeypatch, bypass, host, direct):
    monkeypatch.setenv("no_proxy", bypass)
    assert proxy_for(f"http://{host}:30000/llm") == (None if direct else proxy.url)


@pytest.mark.parametrize("client", ["poll", "prometheus", "snapshot"])
@pytest.mark.parametrize("direct", [True, False])
def test_every_client_obeys_a_range(proxy, enter, collect, monkeypatch, client, direct):
    """Loopback never goes through a proxy, so here it is made to pass for another machine."""
    server = enter(ScriptedServer({"/v1/loads": reply(loads_body)}))
    monkeypatch.setattr(Target, "is_local", False)
    monkeypatch.setattr("sglscope.collectors.http._LOOPBACK", re.compile(r"(?!)"))
    monkeypatch.setenv("no_proxy", "2001:db8::/32," + ("127.0.0.0/8" if direct else "192.0.2.0/24"))
    if client == "poll":
        collect(server.url)
    elif client == "snapshot":
        assert program_at(server.url, None) == "server"
    else:
        with pytest.raises(InputError):
            open_prometheus(server.url)
    wait_for(lambda: server.requests or proxy.requests)
    assert (bool(server.requests), bool(proxy.requests)) == (direct, not direct)
