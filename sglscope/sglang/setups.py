"""Tells how a server was set up, and what differs between two setups."""

from collections.abc import Iterator, Mapping

from sglscope.model.records import Setting, TargetInfo
from sglscope.sglang import facts
from sglscope.sglang.launch import HIDDEN
from sglscope.sglang.releases import NEWEST, exact_release, known_release, pipeline_stages

# These differ between replicas that are set up alike. The pool's size varies with the memory that was free.
_OF_ONE_LAUNCH = frozenset(
    {"host", "port", "nccl_port", "dist_init_addr", "node_rank", "base_gpu_id", "random_seed", "grpc_port"}
    | {"disaggregation_bootstrap_port", "max_total_num_tokens"}
)
_MOST_CHANGES = 8


def setup_of(info: TargetInfo) -> dict[str, Setting]:
    """Its flags, its release and its model, as far as they are known."""
    fields = {**dict(_launch_fields(info)), **info.settings}
    setup = {
        f"--{name.replace('_', '-')}": value for name, value in fields.items() if name not in _OF_ONE_LAUNCH
    }
    return {
        name: value for name, value in (("release", info.version), ("model", info.model)) if value
    } | setup


def differences(before: TargetInfo, after: TargetInfo) -> dict[str, tuple[Setting, Setting]]:
    """What is known of both and differs. A flag that only one launch names is unset in the other."""
    old, new = setup_of(before), setup_of(after)
    if before.flags is not None and after.flags is not None:
        for name in {name for info in (before, after) for name, _ in _launch_fields(info)} - _OF_ONE_LAUNCH:
            for setup in (old, new):
                setup.setdefault(f"--{name.replace('_', '-')}", None)
    return {name: (old[name], value) for name, value in new.items() if old.get(name, value) != value}


def changes_in_words(changes: Mapping[str, tuple[Setting, Setting]]) -> str:
    """Such as "release 0.5.20 → 1.0.1, --max-running-requests 8 → 2", with the release first."""
    ordered = sorted(changes.items(), key=lambda item: (item[0] != "release", item[0] != "model", item[0]))
    said = [f"{name} {shown(old)} → {shown(new)}" for name, (old, new) in ordered[:_MOST_CHANGES]]
    return ", ".join(said) + (f" and {len(changes) - len(said)} more" if len(changes) > len(said) else "")


def shown(value: Setting) -> str:
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "on", False: "off"}[value]
    return str(value)


def accelerators(settings: Mapping[str, Setting]) -> int | None:
    """How many a server takes, on all of its nodes. Under DP attention, the DP ranks divide the TP ranks."""
    tensor, data = settings.get("tp_size"), settings.get("dp_size")
    if not isinstance(tensor, int) or tensor < 1:
        return None
    shares_ranks = settings.get("enable_dp_attention") or not isinstance(data, int)
    return tensor * pipeline_stages(settings) * (1 if shares_ranks else max(1, int(data or 1)))


def _launch_fields(info: TargetInfo) -> Iterator[tuple[str, Setting]]:
    """The launch flags by the names of their fields, so that an alias or an abbreviation is no change."""
    named = exact_release(info.version)
    release = (named and known_release(min(named, NEWEST))) or NEWEST
    for text in f" {info.flags or ''}".split(" --")[1:]:
        typed, *values = f"--{text}".split()
        known = facts.present("flags", release)
        fields = {facts.field_of(name, known[name]) for name in facts.flags_matching(typed, release)}
        name = fields.pop() if len(fields) == 1 else typed[2:].replace("-", "_")
        yield name, "set" if values == [HIDDEN] else " ".join(values) or True
