"""Every rule, in the order in which they run. Each is the one Rule in the module of its name."""

from importlib import import_module
from typing import TYPE_CHECKING

from msgspec import defstruct, structs

from sglscope.diagnosis.rule import Rule, SharedThresholds
from sglscope.model.records import Finding

RULE_IDS = (
    "rollout",
    "start-failed",
    "unreachable",
    "restart-loop",
    "rank-missing",
    "paused",
    "compiling",
    "starting",
    "no-output",
    "long-step",
    "rank-silent",
    "pd-stuck",
    "no-progress",
    "cuda-graphs",
    "slow-steps",
    "prefill-starves-decode",
    "speculation-wasted",
    "slow-transfer",
    "pd-waiting",
    "imbalance",
    "mamba-full",
    "kv-exhausted",
    "slots-full",
    "adapters-full",
    "backlog",
    "front-end-busy",
    "transfers-fail",
    "requests-fail",
    "clients-give-up",
    "unexplained",
    "error-flood",
    "runaway-answers",
    "orphaned-work",
    "kv-leak",
    "cache-cold",
    "cache-thrash",
    "kv-events-unreliable",
    "legacy-caller",
    # These are about a whole deployment.
    "router-down",
    "no-replica",
    "breakers-open",
    "router-overloaded",
    "router-errors",
)


def _load(rule_id: str) -> Rule:
    names = vars(import_module(f"{__name__}.{rule_id.replace('-', '_')}"))
    rule: Rule = names[rule_id.title().replace("-", "")]()
    return rule


RULES = {rule_id: _load(rule_id) for rule_id in RULE_IDS}

if TYPE_CHECKING:
    Thresholds = SharedThresholds
else:
    # The `[thresholds]` table of the config, which has the fields of all rules.
    _FIELDS = {
        each.name: (each.name, each.type, each.default)
        for rule in RULES.values()
        for each in structs.fields(rule)
    }
    Thresholds = defstruct("Thresholds", _FIELDS.values(), bases=(SharedThresholds,), module=__name__)


def describe(finding: Finding) -> Finding | None:
    """The finding with its words made anew. None if its rule is not here, or has evidence of other names."""
    try:
        return RULES[finding.rule].in_words(finding)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
