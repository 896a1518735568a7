"""Targets as people type them."""

import pytest

from sglscope.common.errors import InputError
from sglscope.model.targets import distinct, parse_target


@pytest.mark.parametrize(
    "text",
    [
        "gpu-a",
        "gpu-a:30000",
        " gpu-a:30000\r\n",
        "HTTP://GPU-A:30000",
        "http://gpu-a:30000/",
        "http://gpu-a:30000/v1",
        "http://gpu-a:30000/v1/",
        "gpu-a:30000/v1/loads",
        "gpu-a:30000/get_load",
    ],
)
def test_spellings_of_one_server(text):
    target = parse_target(text)
    assert (target.name, target.url) == ("gpu-a:30000", "http://gpu-a:30000")


@pytest.mark.parametrize(
    ("text", "name", "url"),
    [
        ("a=gpu-a:1", "a", "http://gpu-a:1"),
        ("größe 1 = gpu-a:1", "größe 1", "http://gpu-a:1"),
        ("[::1]:8000", "[::1]:8000", "http://[::1]:8000"),
        ("https://gateway/llm/v1", "gateway/llm", "https://gateway/llm"),
        ("https://me:a=b@gateway", "gateway", "https://gateway"),
    ],
)
def test_names_and_addresses(text, name, url):
    target = parse_target(text)
    assert (target.name, target.url) == (name, url)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "host:port"),
        ("gpu a:30000", "host:port"),
        ("gpu-a:300000", "65535"),
        ("::1:8000", "brackets"),
        ("ftp://gpu-a", "scheme"),
        ("gpu-a:30000?x=1", "query"),
        ("gpu-a?key=secret", "query"),
        ("\udcff=gpu-a", "UTF-8"),
        ("\x01@[::]@[:", "brackets"),
    ],
)
def test_what_is_no_target_says_why(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_target(text)


@pytest.mark.parametrize(
    "text",
    [
        "http://me:hunter2@gpu-a:x",
        "http://me:hunter2/x@gpu-a",
        "gpu-a:30000?key=hunter2",
        "ftp://me:hunter2@a",
    ],
)
def test_an_error_shows_no_password(text):
    with pytest.raises(InputError) as refusal:
        parse_target(text)
    assert "hunter2" not in str(refusal.value)


def test_a_target_shows_no_password():
    target = parse_target("me:hunter2@gpu-a:30000")
    assert target.basic_auth == ("me", "hunter2")
    assert "hunter2" not in repr(target)


@pytest.mark.parametrize(
    ("texts", "cause"), [(["gpu-a", "b=gpu-a:30000/v1"], "twice"), (["a=gpu-a", "a=gpu-b"], "named 'a'")]
)
def test_a_clash_is_refused(texts, cause):
    with pytest.raises(InputError, match=cause):
        distinct(map(parse_target, texts))
