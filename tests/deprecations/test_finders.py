"""What counts as a use. Each case is a file's name and text; a use is expected on its last line."""

import pytest

from sglscope.deprecations.scan import scan

LOADS = 'reply = requests.get(url + "/v1/loads").json()\n'

USES = {
    "/get_load": [
        ("a.py", 'requests.get(f"{base}/get_load")'),
        ("a.py", 'requests.get(base + "/get_load?x=1")  # the load'),
        ("a.py", 'def f():\n    return "/get_load/"'),
        ("a.py", 'ROUTES = [\n    "%s/get_load"'),
        ("a.py", 'url = base + \\\n    "/get_load"'),
        ("a.py", 'url = "http://gpu-a:30000/llm/get_load#x"'),
        ("a.py", """url = f"{base.rstrip('/')}/get_load\""""),
        ("a.py", 'url = urljoin(base, "get_load")'),
        ("a.py", 'await client.get("get_load")'),
        ("a.py", 'sock.send(b"GET /get_load HTTP/1.1")'),
        ("a.py", 'SCRIPT = """\ncurl $URL/get_load"""'),
        ("a.py", 'print "Python 2", "/get_load"'),
        ("a.rs", "fn f<'a>(x: &'a str) { get(format!(\"{}/get_load\", x)) }"),
        ("a.rs", 'let url = r#"http://gpu-a/get_load"#;'),
        ("a.go", 'http.Get(fmt.Sprintf("http://%s/get_load", host))'),
        ("a.go", 'url.JoinPath(base, "get_load")'),
        ("a.ts", "await fetch(`${this.base}/get_load`);"),
        ("a.js", "if (/https?:\\/\\//.test(base)) fetch(base + '/get_load')"),
        ("a.java", 'URI.create(base + "/get_load");'),
        ("a.sh", 'echo "${#hosts}"; curl -s "$HOST:$PORT/get_load"'),
        ("a.sh", "curl gpu-a/get_load"),
        ("a.sh", "URL=$(server_url)/get_load"),
        ("poll", "#!/bin/sh\nwget -qO- localhost:30000/get_load"),
        ("a.yaml", "note: it's a probe\npath: /get_load"),
        ("a.yaml", "url: {{ .Values.server }}/get_load"),
        ("a.toml", 'path = "/get_load"'),
        ("a.json", '{"url": "http:\\/\\/gpu-a\\/get_load"}'),
        ("nginx.conf", "location = /get_load {"),
        ("nginx.conf", "location ~ ^/(health|get_load)$ {"),
        ("Dockerfile.gpu", "HEALTHCHECK CMD curl -f http://localhost/get_load"),
    ],
    "/get_weight_version": [("a.py", 'get(url + "/get_weight_version")')],
    "aggregate": [
        ("a.py", LOADS + 'totals = reply["aggregate"]'),
        ("a.py", LOADS + "totals = reply.get('aggregate', {})"),
        ("a.py", 'n = reply["aggregate"]["total_waiting_reqs"]'),
        ("a.py", LOADS + "class Reply(BaseModel):\n    aggregate: Totals"),
        ("a.js", 'fetch("/v1/loads");\nshow(reply?.aggregate);'),
        ("a.js", 'const { loads, aggregate } = await get("/v1/loads");'),
        ("a.rs", "// From /v1/loads\nstruct Reply {\n    pub aggregate: Option<Totals>,"),
        ("a.go", 'const path = "/v1/loads"\ntype Reply struct {\n\tTotals Totals `json:"aggregate"`'),
        ("a.go", "n := reply.Aggregate.TotalRunningReqs"),
        ("a.sh", "curl $URL/v1/loads | jq .aggregate"),
        ("a.yaml", "url: http://gpu-a/v1/loads\nvalueLocation: aggregate.total_reqs"),
    ],
    "meta_info.num_running_reqs": [
        ("a.py", 'out["meta_info"]["num_running_reqs"]'),
        ("a.py", 'out.get("meta_info", {}).get("num_running_reqs", 0)'),
        ("a.py", 'meta = out.get("meta_info") or {}\nn = meta["num_running_reqs"]'),
        ("a.py", 'getattr(out.meta_info, "num_running_reqs")'),
        ("a.ts", "const n = out.meta_info?.num_running_reqs;"),
        ("a.ts", "const { num_running_reqs } = out.meta_info;"),
        ("a.rs", 'out.get("meta_info")?\n    .get("num_running_reqs")'),
        ("a.rs", "struct MetaInfo {\n    id: String,\n    num_running_reqs: u32,"),
        ("a.go", "meta := out.MetaInfo\nn := meta.NumRunningReqs"),
        ("a.go", 'type MetaInfo struct {\n\tRunning int `json:"num_running_reqs"`'),
        ("a.sh", "jq '.meta_info | .num_running_reqs'"),
    ],
    "meta_info.num_waiting_reqs": [("a.sh", "jq .meta_info.num_waiting_reqs")],
    "WatchLoadUpdateReq": [
        ("a.py", "from sglang.srt.managers.io_struct import (\n    Abort,  # (why)\n    WatchLoadUpdateReq)"),
        ("a.py", "from sglang.srt.managers.io_struct import *\nWatchLoadUpdateReq()"),
        ("a.py", "from sglang.srt.managers import io_struct as io\nio.WatchLoadUpdateReq()"),
    ],
    "GetLoadReqInput": [("a.py", "from sglang.srt.managers.io_struct import GetLoadReqInput as Ask")],
}

NO_USES = [
    ("a.py", 'get(url + "/get_loads"); get(url + "/get_load_balance"); get("/forget_load")'),
    ("a.py", "def get_load(): ...\nshare = total/get_load() + total /weight_version + self.get_load()"),
    ("a.py", 'from get_load import main\n__all__ = ["get_load"]'),
    ("a.py", 'run("tools/get_load.py"); run("./get_load"); run(f"{data_dir}/get_load")'),
    ("a.py", 'version = requests.get(url).json()["weight_version"]'),
    ("a.py", '# was url + "/get_load"\nx = 1  # http://gpu-a/get_load'),
    ("a.py", 'def f():\n    """Replaces http://gpu-a/get_load."""\n    r"/get_load"'),
    ("a.py", """log.info("We moved from /get_load, and '/get_load' is gone")"""),
    ("a.rs", '/// Calls "/get_load".\n/* get("/get_load")\n*/ use crate::get_load;'),
    ("a.go", 'import "example.com/tools/get_load" // "/get_load"'),
    ("a.js", 'import a from "../get_load"; const b = require("@/get_load");'),
    ("a.sh", "# curl $URL/get_load\n$SCRIPT_DIR/get_load; /usr/local/bin/get_load; scripts/get_load"),
    ("a.yaml", "path: /v1/loads  # not /get_load"),
    ("a.py", LOADS + 'df.groupby("dp_rank").aggregate("sum"); db.jobs.aggregate([]); f({"aggregate": 1})'),
    (
        "a.py",
        LOADS + 'aggregate = sum(x)\nreply["aggregate"] = aggregate\nprint(args.aggregate, "aggregate")',
    ),
    ("a.py", 'totals = report["aggregate"]["total_tokens"]'),
    ("a.py", LOADS + 'meta = out["meta_info"]\nnum_running_reqs = reply["loads"][0]["num_running_reqs"]'),
    ("a.py", 'info = out["meta_info"]\ninfo = loads[0]\nn = info["num_running_reqs"]'),
    ("a.rs", "struct MetaInfo {\n    id: String,\n}\nstruct Load {\n    num_running_reqs: u32,\n}"),
    ("a.py", "from sglang.srt.managers.io_struct import GenerateReqInput\n# GetLoadReqInput is gone"),
    ("a.py", "import sglang\nfrom tokenspeed.io_struct import GetLoadReqInput"),
    ("a.py", "import sglang\nclass WatchLoadUpdateReq: ..."),
]


def found_in(folder, name, text):
    (folder / name).write_text(text + "\n")
    result = scan([folder])
    assert result.files == 1
    return [(use.line, use.legacy.name) for use in result.uses]


@pytest.mark.parametrize(
    ("legacy", "name", "text"), [(legacy, *case) for legacy, cases in USES.items() for case in cases]
)
def test_a_use_is_found(tmp_path, legacy, name, text):
    assert found_in(tmp_path, name, text) == [(text.count("\n") + 1, legacy)]


@pytest.mark.parametrize(("name", "text"), NO_USES)
def test_a_namesake_is_no_use(tmp_path, name, text):
    assert found_in(tmp_path, name, text) == []
