"""The ways in which a server's log is wrapped, recoded and packed before it reaches us."""

import bz2
import codecs
import gzip
import json
import lzma
import re

import pyarrow as pa

STAMP = "2026-12-25T04:12:24.123456789Z"
BAR = "\rLoading shards:  50%|█████     | 1/2 [00:01<00:01,  1.20it/s]"
ACCESS = re.compile(r'INFO(: +)(\S+):\d+ - "([^"]*)" (\d+)(.*)')


def access(path="/get_load", caller="10.0.0.9", status="200 OK", clock="04:12:24"):
    return f'[2026-12-25 {clock}] INFO:     {caller}:58050 - "GET {path} HTTP/1.1" {status}\n'


def nginx(path="/get_load", caller="10.0.0.9", status=200, referer="-", agent="curl/8.5.0"):
    return (
        f'{caller} - - [25/Dec/2026:06:12:24 +0200] "GET {path} HTTP/1.1" {status} 12 "{referer}" "{agent}"\n'
    )


def each_line(rewrite):
    return lambda log: "".join(rewrite(line) for line in re.findall(r".*\n", log)).encode()


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def coloured(line):
    return ACCESS.sub(
        '\x1b[32mINFO\x1b[0m\\1\\2:1 - "\x1b[1m\\3\x1b[0m" \x1b[32m\\4\\5\x1b[0m',
        line,
    )


def docker(text, stream="stdout"):
    record = json.dumps({"log": text, "stream": stream, "time": STAMP}, separators=(",", ":"))
    return record.replace("&", "\\u0026") + "\n"


def in_pieces(line, size=61):
    return [line[start : start + size] for start in range(0, len(line), size)]


def docker_pieces(line):
    return docker("noise\n", "stderr").join(map(docker, in_pieces(line)))


def cri_pieces(line):
    *pieces, last = in_pieces(line.removesuffix("\n")) or [""]
    noise = f"{STAMP} stderr F noise\n"
    return "".join(f"{STAMP} stdout P {piece}\n{noise}" for piece in pieces) + f"{STAMP} stdout F {last}\n"


def as_nginx(line):
    found = ACCESS.search(line)
    return nginx(found[3].split()[1], found[2], found[4]) if found else ""


def in_members(log):
    data = log.encode()
    return b"".join(gzip.compress(data[start : start + 1000]) for start in range(0, len(data), 1000))


FORMS = {
    "plain": str.encode,
    "no final line break": lambda log: log.rstrip().encode(),
    "no times": each_line(lambda line: re.sub(r"^\[.*?\] ", "", line)),
    "colour": each_line(coloured),
    "CRLF": lambda log: log.replace("\n", "\r\n").encode(),
    "CR": lambda log: log.replace("\n", "\r").encode(),
    "BOM": lambda log: log.encode("utf-8-sig"),
    "UTF-16 LE": lambda log: log.encode("utf-16-le"),
    "UTF-16 BE": lambda log: log.encode("utf-16-be"),
    "UTF-16 LE with BOM": lambda log: codecs.BOM_UTF16_LE + log.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE with BOM": lambda log: codecs.BOM_UTF16_BE + log.encode("utf-16-be"),
    "progress bars": prefixed(BAR * 3),
    "progress bars that return": prefixed(BAR + "\r"),
    "invalid bytes": lambda log: log.encode().replace(b"\n", b"\n\xff\xc3\x28 \xe2\x82"),
    "zeros first": lambda log: bytes(5000) + log.encode(),
    "Docker": each_line(docker),
    "Docker with a terminal": each_line(lambda line: docker(BAR + coloured(line).replace("\n", "\r\n"))),
    "Docker in pieces": each_line(docker_pieces),
    "Docker with BOM": lambda log: codecs.BOM_UTF8 + each_line(docker_pieces)(log),
    "CRI": prefixed(f"{STAMP} stdout F "),
    "CRI in pieces": each_line(cri_pieces),
    "CRI in pieces with CRLF": each_line(lambda line: cri_pieces(line).replace("\n", "\r\n")),
    "kubectl": prefixed(f"[pod/sglang-7d9f/server] {STAMP} "),
    "compose": prefixed("\x1b[36msglang-1  | \x1b[0m"),
    "journald": prefixed("Dec 25 04:12:24 gpu-a python3[812]: "),
    "journald with ISO times": prefixed("2026-12-25T05:12:24+0100 gpu-a python3[812]: "),
    "Ray": prefixed("(SGLangEngine pid=812, ip=10.1.1.1) "),
    "query strings": lambda log: log.replace(" HTTP/", "?a=1&next=/get_load HTTP/").encode(),
    "nginx": each_line(as_nginx),
    "nginx with a path prefix": each_line(lambda line: as_nginx(line).replace(" /", " /llm/gpu-a/")),
    "nginx in Docker": each_line(lambda line: docker(as_nginx(line) or "\n")),
}
PACKED = {
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip in members": in_members,
    "gzip padded with zeros": lambda log: gzip.compress(log.encode()) + bytes(512),
    "gzip of UTF-16": lambda log: gzip.compress(log.encode("utf-16")),
    "xz": lambda log: lzma.compress(log.encode(), preset=0),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "zstd": lambda log: pa.compress(log.encode(), "zstd", asbytes=True),
}
