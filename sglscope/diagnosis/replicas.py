"""Says what the loss of a replica leaves of its deployment."""

from typing import Any

from sglscope.common.words import counted

_STAGES = {
    "bootstrap": "in the prefill side's bootstrap queue",
    "in-flight": "on the prefill side to send their KV",
    "prealloc": "in the decode side's prealloc queue",
    "transfer": "on the decode side for their KV",
    "retracted": "in the decode side's retracted queue",
}


def replicas_sentence(facts: dict[str, Any]) -> str:
    """What a finding's evidence says of the other replicas, with a space in front; or nothing."""
    if "replicas_left" not in facts:
        return ""
    left, deployment = facts["replicas_left"], facts["deployment_target"]
    replica = f"{facts['role'] or ''} replica".strip()
    if left:
        verb = "serves" if left == 1 else "serve"
        return f" {left:,.0f} of the {counted(facts['replicas'], replica)} of {deployment} still {verb}."
    said = f" {deployment} has no {replica} left"
    if stage := _STAGES.get(facts.get("held_stage", "")):
        return f"{said}, and {counted(facts['held_reqs'], 'request waits', 'requests wait')} {stage}."
    return f"{said}."
