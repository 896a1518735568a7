"""What counts as a launch flag of SGLang's. `DP` stands for --enable-dp-attention, which 1.0.1 refuses."""

import json
from textwrap import dedent

import pytest

from sglscope.deprecations.scan import scan

DP = "--enable-dp-attention"
NEW = (1, 0, 1)
POD = "spec:\n  containers:\n  - name: server\n    image: example/server\n"

LAUNCHES = [
    ("a.sh", "LAUNCH --model-path m DP"),
    ("a.sh", "sglang serve m \\\n  --tp 8 \\\n  `# many ranks` \\\n  DP > log 2>&1 &"),
    ("a.sh", "CUDA_VISIBLE_DEVICES=0 nohup /opt/bin/sglang serve --model m DP"),
    ("a.sh", 'docker run --gpus all lmsysorg/sglang bash -c "cd /w && LAUNCH \\\n DP"'),
    ("a.sh", 'if [ $N -gt 1 ]; then\n  ARGS="--dp 2 DP"\nelse\n  ARGS=""\nfi\nLAUNCH $ARGS'),
    ("a.sh", 'args=(\n  --port 1  # it\'s free\n)\nargs+=(DP)\nLAUNCH "${args[@]}"'),
    ("a.sh", 'CMD="LAUNCH"\n[ -n "$X" ] && CMD="$CMD DP"\neval $CMD'),
    ("a.sh", 'RUN="LAUNCH"\n$RUN --port 1 DP'),
    ("a.sh", 'start() {\n  LAUNCH "$@"\n}\nstart --port 1 DP'),
    ("a.sh", "start() {\n  LAUNCH $FLAGS\n}\nFLAGS=DP\nstart"),
    ("a.sh", "LAUNCH ${EXTRA:-DP}"),
    ("a.sh", "cat <<EOF > job.sh\n# don't edit\nit's generated\nLAUNCH DP\nEOF\necho 'done'"),
    ("a.sh", 'echo "LAUNCH DP" > job.sh'),
    ("a.sh", "python -m dynamo.sglang --namespace x DP"),
    ("a.sh", "python -m sglang_router.launch_server --router-policy random DP"),
    ("a.service", "[Service]\nExecStart=/usr/bin/LAUNCH \\\n  DP"),
    ("Makefile", "FLAGS := --tp 8 DP\nserve:\n\t@$(PYTHON) -m sglang.launch_server $(FLAGS)"),
    ("Makefile", "serve:\n\tsglang serve m $(FLAGS)\nFLAGS=--tp 8 DP"),
    ("Dockerfile", 'CMD ["python3", "-m", "sglang.launch_server", \\\n  "DP"]'),
    ("Dockerfile", 'ENTRYPOINT ["sglang", "serve"]\nCMD ["--tp", "8", "DP"]'),
    ("Dockerfile", 'ENV ARGS="DP"\nCMD LAUNCH \\\n  # a comment\n  $ARGS'),
    ("Dockerfile", 'CMD ["sh", "-c", "LAUNCH DP"]'),
    ("compose.yml", "services:\n  a:\n    entrypoint: LAUNCH\n    command: --tp 8\n      DP"),
    ("compose.yml", "services:\n  a:\n    command: >\n      LAUNCH\n      --tp 8\n      DP"),
    ("compose.yml", "x: &x\n  entrypoint: LAUNCH\nservices:\n  a:\n    <<: *x\n    command: [DP]"),
    ("pod.yaml", POD + "    command: [python3, -m, sglang.launch_server]\n    args:\n    - --tp=8\n    - DP"),
    ("pod.yaml", POD + "    command: [sh, -c]\n    args:\n    - |\n      LAUNCH \\\n        DP"),
    ("pod.yaml", POD + "    env:\n    - {name: X, value: DP}\n    command: [sglang, serve, $(X)]"),
    ("pod.yaml", "kind: Service\n---\nimage: lmsysorg/sglang:v0.5.12\nargs: [DP]"),
    ("values.yaml", "sglang:\n  extraArgs:\n  - DP"),
    (
        "t.yaml",
        POD + "    args:\n    - sglang\n    - serve\n    - {{ .Values.m | quote }}\n"
        "    {{- if .Values.dp }}\n    - DP\n    {{- end }}",
    ),
    ("t.yaml", "args:\n- |\n  LAUNCH \\\n  {{- if .Values.dp }}\n  DP \\\n  {{- end }}\n  --port 1"),
    ("task.json", '{"command": ["python", "-m", "sglang.launch_server",\n\t"DP"]}'),
    ("a.go", 'exec.Command("python", "-m", "sglang.launch_server", "--port", port,\n"DP")'),
    ("a.py", 'run([sys.executable, "-m", "sglang.launch_server", "--port", str(port),\n "DP"])'),
    ("a.py", 'cmd = ["sglang", "serve", model]\nif dp:\n    cmd.append("DP")'),
    ("a.py", 'é = "é"; extra = ["DP"] if dp else []\nrun(["python", "-m", "sglang.launch_server", *extra])'),
    ("a.py", 'os.system(\n    f"LAUNCH --port {port} "\n    "DP"\n)'),
    ("a.py", 'cmd = "LAUNCH"\ncmd += f" --port {port} DP"'),
    ("a.py", 'cmd = shlex.split("LAUNCH") + ["DP"]'),
    ("a.py", 'from sglang.srt.server_args import prepare_server_args\nprepare_server_args(["DP"])'),
]

OTHERS = [
    ("a.sh", "LAUNCH --port 1 &\nvllm serve m DP"),
    ("a.sh", "LAUNCH --port 1 | other DP; third DP"),
    ("a.sh", "docker run DP image LAUNCH --tp 2 --model m"),
    ("a.sh", "LAUNCH --port 1  # DP\n# LAUNCH DP"),
    ("a.sh", 'echo "Try: LAUNCH DP"'),
    ("a.sh", 'ARGS="DP"\nother $ARGS\nARGS="--port 1"\nLAUNCH $ARGS'),
    ("a.sh", 'CMD="LAUNCH"\n$CMD\nCMD="other serve DP"'),
    ("a.sh", "python -m sglang_router.launch_router --worker-urls x DP"),
    ("a.sh", "B=default\nLAUNCH --attention-backend $B --tp-size=$(nproc)"),
    ("a.sh", "sglang serve --model-type llm m --dry-run"),
    ("pod.yaml", POD + "    command: [sglang, serve]\n  - name: other\n    args: [DP]"),
    ("values.yaml", "sglang:\n  router:\n    args: [DP]\n  sidecar:\n    image: other\n    args: [DP]"),
    ("a.py", 'import sglang\nparser.add_argument("DP", help="As in LAUNCH DP")'),
    ("a.py", '"""LAUNCH DP"""\nraise RuntimeError("Run LAUNCH DP")'),
    ("a.py", 'def a():\n    cmd = ["sglang", "serve"]\ndef b():\n    cmd = ["other"]\n    cmd += ["DP"]'),
]


def written(text):
    return dedent(text).replace("DP", DP).replace("LAUNCH", "python -m sglang.launch_server") + "\n"


def scanned(folder, files, release=NEW):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(written(text))
    return scan([folder], release=release)


@pytest.mark.parametrize(("name", "text"), LAUNCHES)
def test_a_flag_is_found_on_its_line(tmp_path, name, text):
    result = scanned(tmp_path, {name: text})
    line = written(text).partition(DP)[0].count("\n") + 1
    assert [(use.legacy.name, use.line, use.breaks_in(NEW)) for use in result.uses] == [(DP, line, True)]
    assert result.skipped == []


@pytest.mark.parametrize(("name", "text"), OTHERS)
def test_another_programs_flag_is_no_use(tmp_path, name, text):
    result = scanned(tmp_path, {name: text})
    assert (result.uses, result.skipped) == ([], [])


@pytest.mark.parametrize(
    ("flags", "release", "cause", "corrected"),
    [
        ("--dp 4 DP", NEW, "refused", "--attn-dp-size 4"),
        ("--cuda-graph-max-bs=64", NEW, "gone", "--cuda-graph-max-bs-decode 64"),
        ("--disable-cuda-graph", NEW, "refused", "--disable-decode-cuda-graph --disable-prefill-cuda-graph"),
        ("--tool-call-parser qwen25", NEW, "value", "--tool-call-parser qwen"),
        ("--load-balance-method shortest_queue", NEW, "value", None),
        (
            "--mem-frac 0.8 --schedule-p fcfs --chunked 1 --max-run 8",
            NEW,
            "ambiguous",
            "--max-running-requests 8",
        ),
        ("--cuda-graph-max 8", NEW, "gone", "--cuda-graph-max-bs-decode 8"),
        ("--show-time", NEW, "refused", None),
        ("--grpc-mode", NEW, "refused", None),
        ("--attn-dp-size 2", (0, 5, 12), "newer", None),
        ("--no-such-flag", NEW, "unknown", None),
    ],
)
def test_each_failure_has_its_cause_and_its_correction(tmp_path, flags, release, cause, corrected):
    (use,) = scanned(tmp_path, {"a.sh": f"LAUNCH {flags}"}, release).uses
    assert (use.breaks_in(release), use.legacy.cause, use.corrected) == (True, cause, corrected)


@pytest.mark.parametrize("flags", ["--dp-size 2 DP", "--cuda-graph-max-bs 8"])
def test_a_flag_that_goes_later_is_listed_and_breaks_nothing(tmp_path, flags):
    (use,) = scanned(tmp_path, {"a.sh": f"LAUNCH {flags}"}, (0, 5, 19)).uses
    assert not use.breaks_in((0, 5, 19))


def test_a_charts_values_count_only_where_they_reach_the_server(tmp_path):
    template = """\
        containers:
        - name: server
          command: [sglang, serve]
          args:
            - --port={{ .Values.port }}
            {{- toYaml .Values.engine.extra | nindent 4 }}
        - name: other
          args: {{ toYaml .Values.other }}
        """
    values = "other: [DP]\nport: 1\nengine:\n  extra:\n  - DP"
    result = scanned(tmp_path, {"chart/templates/pod.yaml": template, "chart/values.yaml": values})
    assert [(use.path, use.line) for use in result.uses] == [(str(tmp_path / "chart/values.yaml"), 5)]


@pytest.mark.parametrize("action", ['include "more" .', "toYaml .Values.extra"])
def test_flags_from_a_template_or_from_values_that_are_not_at_hand_are_named(tmp_path, action):
    template = f"command:\n  - sglang\n  - serve\n  {{{{- {action} | nindent 2 }}}}"
    result = scanned(tmp_path, {"templates/pod.yaml": template})
    assert [(line, what) for _, line, what in result.unchecked] == [(2, "the flags that a template adds")]


def test_the_file_that_config_names_is_read(tmp_path):
    files = {"a.sh": "LAUNCH --config /etc/server.yaml", "other.yaml": "enable-dp-attention: true"}
    assert [what for *_, what in scanned(tmp_path, files).unchecked] == [
        "the flags in the file that --config names"
    ]
    result = scanned(
        tmp_path, {"server.yaml": "dp_size: 2\nenable-metrics: false\nenable-dp-attention: true"}
    )
    assert ([(use.line, use.corrected) for use in result.uses], result.unchecked) == (
        [(3, "--attn-dp-size 2")],
        [],
    )


def test_flags_that_only_running_would_tell_are_named(tmp_path):
    result = scanned(tmp_path, {"a.sh": "LAUNCH --port $PORT $EXTRA\nsglang serve m --num-gpus 2"})
    assert [(line, what) for _, line, what in result.unchecked] == [
        (1, "the flags in $EXTRA"),
        (2, "the flags of a diffusion server or another backend"),
    ]


def test_a_notebooks_shell_lines_and_python_are_both_read(tmp_path):
    cells = [
        f"if True:\n    !sglang serve m \\\n  {DP}",
        "%%bash\npython -m sglang.bench_serving",
        "import sglang.srt.conversation",
    ]
    (tmp_path / "a.ipynb").write_text(
        json.dumps({"cells": [{"cell_type": "code", "source": each} for each in cells]})
    )
    result = scan([tmp_path])
    assert ([(use.cell, use.legacy.kind) for use in result.uses], result.skipped) == (
        [(1, "flag"), (2, "module"), (3, "module")],
        [],
    )


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (
            "a.py",
            'print "old"\nfrom sglang.srt.conversation import X\nrun(["sglang", "serve", "DP"])',
            "Python at line 1",
        ),
        ("a.yaml", "a: [\ncommand: LAUNCH DP", "YAML"),
        ("a.json", '{"a": ["sglang", "serve", "DP"]', "JSON"),
        ("a.yaml", "a: " + "[\n" * 50_000 + "b: LAUNCH DP", "nested"),
    ],
    ids=["python", "yaml", "json", "nested"],
)
def test_a_file_that_cannot_be_parsed_is_named_and_still_searched(tmp_path, name, text, reason):
    result = scanned(tmp_path, {name: text})
    assert reason in dict(result.skipped)[str(tmp_path / name)]
    assert DP in [use.legacy.name for use in result.uses]


@pytest.mark.slow
def test_nothing_in_a_file_is_run_and_no_alias_or_variable_grows_without_end(tmp_path):
    aliases = "a0: &a0 [sglang]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    files = {
        "a.yaml": f"{aliases}b: &b [*b]\nc: !!python/object/apply:os.mkdir [{tmp_path}/ran]",
        "a.sh": "A=--port\n" + 'A="$A $A"\n' * 60 + f"LAUNCH $A $(mkdir {tmp_path}/ran)",
        "a.py": f'import os\nos.mkdir("{tmp_path}/ran")\na = ["sglang"]\n' + "a = a + a\n" * 60,
    }
    assert scanned(tmp_path, files).files == 3
    assert not (tmp_path / "ran").exists()
