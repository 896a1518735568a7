"""`scan` exits with 0 only if it saw every flag. `DP` and `LAUNCH` stand for text, as in test_launches."""

import pytest

from tests.deprecations.test_launches import written

CONFIG_MAP = """\
kind: ConfigMap
data:
  server.yaml: |
    model-path: org/llama
    %s
---
command: [sglang, serve, --config, /etc/sglang/server.yaml]"""
TABLE = """\
declare -A BY_MODEL=(
  ["large"]="--tp-size 8 %s"
  [small]=""
)
FLAGS="${BY_MODEL[$1]}"
LAUNCH $FLAGS"""
SOURCING = "source ./flags.env\nLAUNCH --model-path org/llama $EXTRA_ARGS"
CONFIGURED = "LAUNCH --config server.yaml"

BREAKS = {
    "sourced": {"run.sh": SOURCING, "flags.env": 'EXTRA_ARGS="--dp-size 8 DP"'},
    "sourced twice": {
        "run.sh": '. "$(dirname "$0")/lib/a.sh"\nLAUNCH $X',
        "lib/a.sh": "source b.sh\nsource a.sh",
        "lib/b.sh": "export X=DP",
    },
    "included": {"Makefile": "include flags.mk\nserve:\n\tLAUNCH $(X)", "flags.mk": "X := DP"},
    "table": {"run.sh": TABLE % "DP"},
    "table by entry": {"run.sh": 'T[a]="--tp 8 DP"\nT[b]="--tp 1"\nLAUNCH ${T[$1]}'},
    "list of choices": {"run.sh": 'C=("--tp 1" "--tp 8 DP")\nLAUNCH ${C[$i]}'},
    "python table": {"a.py": 'T = {"a": ["DP"], "b": []}\nrun(["sglang", "serve", "m", *T[size]])'},
    "printed and run": {"run.sh": 'run() { echo "$1" && eval "$1"; }\nrun "LAUNCH DP"'},
    "false key": {"run.sh": CONFIGURED, "server.yaml": "enable-dp-attention: false"},
    "config map": {"pod.yaml": CONFIG_MAP % "enable-dp-attention: true"},
}
UNSEEN = {
    "no sourced file": {"run.sh": SOURCING},
    "emptied, then sourced": {"run.sh": 'EXTRA_ARGS=""\n' + SOURCING},
    "set in another file": {"run.sh": "LAUNCH $EXTRA_ARGS", "Dockerfile": "ENV EXTRA_ARGS=DP"},
    "arguments": {"run.sh": 'LAUNCH --port 1 "$@"'},
    "after a switch": {"run.sh": "LAUNCH --trust-remote-code $MORE"},
    "after a list": {"run.sh": "LAUNCH --lora-paths a $MORE"},
    "with a default": {"run.sh": "LAUNCH ${MORE:---tp 2}"},
    "from a command": {"run.sh": "LAUNCH `cat flags`"},
    "all of serve's": {"run.sh": "sglang serve $ARGS"},
    "no config": {"run.sh": CONFIGURED},
    "broken config": {"run.sh": CONFIGURED, "server.yaml": "a: ["},
}
FINE = {
    "values": {"run.sh": 'LAUNCH --model-path "$MODEL" --port=$PORT --tp $(nproc) --lora-paths $ADAPTERS'},
    "defaults": {"run.sh": 'P=${P:-30000}\nLAUNCH --port $P --tp "${TP:-${GPUS:-8}}"'},
    "branches": {"run.sh": "if x; then\nM=$1\nelse\nM=$HOME/m\nfi\nLAUNCH --model-path $M"},
    "the model of serve": {"run.sh": 'sglang serve "$MODEL" --tp 2'},
    "python values": {"a.py": 'run(["sglang", "serve", args.model, "--port", str(port), "--tp", f"{tp}"])'},
    "sourced": {"run.sh": "source venv/bin/activate\n" + SOURCING, "flags.env": 'EXTRA_ARGS="--tp 8"'},
    "table": {"run.sh": TABLE % ""},
    "false switch": {"run.sh": CONFIGURED, "server.yaml": "enable-metrics: false"},
    "config map": {"pod.yaml": CONFIG_MAP % "tp-size: 2"},
    "printed": {"run.sh": 'say() { echo "$1"; }\nsay "  LAUNCH DP"'},
    "printed in lines": {"run.sh": 'die() {\n  printf "%s" "$1" >&2\n  exit 1\n}\ndie "Try LAUNCH $X"'},
    "help": {"run.sh": 'say "  LAUNCH --disaggregation-transfer-backend nixl ..."'},
    "waived": {"run.sh": 'LAUNCH "$@"  # sglscope: allow unchecked'},
}


@pytest.mark.parametrize(
    ("files", "status"),
    [
        pytest.param(files, status, id=f"{status} {name}")
        for status, cases in enumerate((FINE, BREAKS, UNSEEN))
        for name, files in cases.items()
    ],
)
def test_the_exit_status_says_what_was_seen(cli, tmp_path, files, status):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(written(text))
    outcome = cli("scan", tmp_path, "--upgrade-to", "1.0.1")
    assert outcome.code == status, outcome
    assert ("--enable-dp-attention refused" in outcome.out) == (status == 1)


def test_a_folder_that_was_not_entered_leaves_the_scan_unsure_until_it_is_named(cli, tmp_path):
    for folder in ("app", "deploy"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "run.sh").write_text(written("LAUNCH --tp 2"))
    (tmp_path / "app" / "deploy").symlink_to(tmp_path / "deploy")
    assert cli("scan", tmp_path / "app").code == 2
    assert cli("scan", tmp_path / "app", tmp_path / "deploy").code == 0
