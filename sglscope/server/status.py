"""Gives the state of a History as JSON, for `status --json` and `/api/status`."""

from math import isnan
from typing import Any

from sglscope.common import words
from sglscope.deprecations.verdict import callers_json
from sglscope.diagnosis.assessment import Assessment, assess
from sglscope.diagnosis.ranks import rank_states
from sglscope.model.catalog import BUILT_IN, LOADS
from sglscope.model.deployments import Deployment
from sglscope.model.messages import Text, in_words
from sglscope.model.records import (
    Caller,
    CannotTell,
    Finding,
    KvSharing,
    KvStream,
    Service,
    TargetInfo,
    Visibility,
)
from sglscope.notify.silences import open_silences
from sglscope.storage.history import History

_AGGREGATE = (
    *("total_running_reqs", "total_waiting_reqs", "total_reqs", "total_used_tokens", "total_tokens"),
    *("avg_token_usage", "avg_throughput", "avg_utilization"),
)
_RANK_METRICS = (
    *("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "num_total_tokens", "max_total_num_tokens"),
    *("max_running_requests", "token_usage", "gen_throughput", "est_throughput", "heartbeat_age_s"),
)


def status_of(history: History, at: float | None = None) -> dict[str, Any]:
    """The state of the fleet as `status --json` prints it, now or at the time `at`."""
    at = None if at is None or at >= history.now() else at
    assessment = assess(history, at)
    services = {row.target: row for row in assessment.services}
    return {
        "time": words.iso(history.now() if at is None else at),
        "verdict": verdict_record(assessment),
        "simulated": history.origin.simulated,
        "problems": list(history.origin.problems),
        "deployments": [deployment_record(*each) for each in assessment.deployments],
        "targets": [_target(history, info, services.get(info.name), at) for info in history.targets(at)],
        "findings": [finding_record(finding) for finding in assessment.findings],
        "silences": open_silences(history),
        "cannot_tell": [
            {"rule": row.rule, "target": row.target, "needs": row.needs}
            for row in history.table(CannotTell, at=at)
        ],
        **callers_json(history.table(Caller, at=at)),
    }


def verdict_record(assessment: Assessment) -> dict[str, str]:
    return {"state": assessment.state, "text": assessment.text}


def deployment_record(deployment: Deployment, service: Service) -> dict[str, Any]:
    routers = [info.name for info in deployment.routers if info.state != "departed"]
    return {
        "name": deployment.name,
        "router": next(iter(routers), None),
        "routers": routers,
        "targets": [info.name for info in deployment.present],
        "replicas": {"serving": service.serving, "total": service.replicas},
        "service": _service(service),
    }


def _service(service: Service) -> dict[str, Any]:
    left_out = ("target", "codes", "serving", "replicas")
    return {name: value for name, value in in_words(service).items() if name not in left_out}


def finding_record(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "category": finding.category,
        "incident": finding.incident or None,
        "target": finding.target,
        "deployment": finding.deployment or None,
        "dp_ranks": list(finding.dp_ranks),
        "since": words.iso(finding.since),
        "message": finding.message,
        "remedy": finding.remedy,
        "impact": finding.impact,
        "log": finding.log and {"file": finding.log.file, "line": finding.log.line},
        "evidence": {name: value for name, value in finding.evidence.items() if type(value) in (int, float)},
    }


def _target(
    history: History, target: TargetInfo, service: Service | None, at: float | None
) -> dict[str, Any]:
    service = service or Service(target.name)
    sharing = next(iter(history.table(KvSharing, target.name, at)), KvSharing(target.name))
    visibility = next(iter(history.table(Visibility, target.name, at)), Visibility(target.name))
    return {
        "name": target.name,
        "url": target.url,
        "version": target.version,
        "source": target.source,
        "state": target.state,
        "detail": _words(target.detail),
        "service": _service(service),
        "deployment": target.deployment,
        "model": target.model,
        "role": target.role,
        "labels": target.labels,
        "server_info_detail": _words(target.info_detail),
        "metrics_detail": _words(target.metrics_detail),
        "log_detail": _words(visibility.log_detail),
        "bad_replies": target.bad_replies,
        "aggregate": {name: target.aggregate.get(name) for name in _AGGREGATE},
        "kv_duplicate_ratio": sharing.kv_duplicate_ratio,
        "kv_duplicate_accuracy": sharing.duplicate_accuracy,
        "ranks": _ranks(history, target, at),
    }


def _ranks(history: History, target: TargetInfo, at: float | None) -> list[dict[str, Any]]:
    sample = history.latest(target.name, LOADS, at)
    if sample is None:
        return []
    states = rank_states(history, target.name, at)
    streams = {row.dp_rank: row for row in history.table(KvStream, target.name, at)}
    return [
        {
            "dp_rank": rank,
            "state": states.get(rank, "unknown"),
            **{name: _plain(name, float(sample[name][column])) for name in _RANK_METRICS},
            "kv": _kv(streams.get(rank), target),
        }
        for column, rank in enumerate(sample.keys)
    ]


def _plain(metric: str, value: float) -> float | None:
    return None if isnan(value) else int(value) if BUILT_IN.metrics[metric].integer else value


def _kv(stream: KvStream | None, target: TargetInfo) -> dict[str, Any]:
    heard = stream if stream and stream.state != "not-connected" else None
    return {
        "state": stream.state if stream else "off",
        "detail": _words(stream.detail if stream else target.kv_detail),
        "resident_blocks": heard and {name: tier.blocks for name, tier in heard.tiers.items()},
        "resident_tokens": heard and {name: tier.tokens for name, tier in heard.tiers.items()},
        "clears": stream and stream.clears,
        "lost_batches": stream and stream.lost_batches,
        "decode_errors": stream and stream.decode_errors,
    }


def _words(text: Text | None) -> str | None:
    return None if text is None else str(text)
