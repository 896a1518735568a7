"""docs/metrics.md, from the catalog. `python -m tests.docs.metrics_page` rewrites it."""

from pathlib import Path

from sglscope.model.catalog import BUILT_IN

PATH = Path(__file__).parents[2] / "docs" / "metrics.md"
_OPENING = """# Metrics

Each group is sampled together. Every sample is kept for an hour. The metrics marked ● are also kept for 24
hours, as each minute's minimum, mean and maximum. Σ marks a counter. SGLang's own fields keep their names,
with their section in front, as in `disagg_`.
"""


def page():
    parts = [_OPENING]
    for group in BUILT_IN.groups.values():
        key = f"Per server and `{group.key}`" if group.key else "Per server"
        period = f"every {group.period_s:g} s" if group.period_s else "at each poll"
        needs = f" Needs `{group.needs}`." if group.needs else ""
        parts.append(
            f"## {group.name}\n\n{key}, {period}.{needs}\n\n| Metric | Unit | | Meaning |\n|---|---|---|---|"
        )
        for metric in group.metrics:
            mark = "●" if metric.charted else "Σ" if metric.kind == "counter" else ""
            parts.append(f"| `{metric.name}` | {metric.unit} | {mark} | {metric.help} |")
        parts.append("")
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
