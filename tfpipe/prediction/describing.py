"""Metrics as text."""

from typing import Any

from tfpipe.plumbing.errors import brief
from tfpipe.runs.learnt import CANNOT_TELL
from tfpipe.tasks import TASKS

SCALARS = tuple(dict.fromkeys(name for task in TASKS for name in task.monitors))

_CLASSES_SHOWN, _CLASSES_SCORED = 12, 30


def scalars_of(metrics: dict[str, Any]) -> dict[str, float]:
    """Those of further targets as `TARGET/METRIC`."""
    scalars = {name: metrics[name] for name in SCALARS if metrics.get(name) is not None}
    for target, own in list(metrics.get("targets", {}).items())[1:]:
        scalars |= {f"{target}/{name}": value for name, value in scalars_of(own).items()}
    return scalars


def one_line(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in scalars_of(metrics).items())


def describe_metrics(metrics: dict[str, Any]) -> str:
    if "targets" in metrics:
        targets = metrics["targets"].items()
        return "\n".join(f"{brief(name)}, {describe_metrics(own)}" for name, own in targets)
    lines = [f"{metrics['rows']:,} rows: {one_line(metrics)}"]
    if (learnt := metrics.get("learnt_rows")) is None:
        lines.append(f"  How many of them the run has trained on is unknown: {CANNOT_TELL}.")
    else:
        lines.append(f"  The run has trained on {learnt:,} of them, counting equal inputs.")
    for name, column in list(metrics.get("columns", {}).items())[:_CLASSES_SCORED]:
        lines.append(f"  {brief(name)}: {one_line(column)}")
    rates, matrix = metrics.get("true_rate", {}), metrics.get("confusion_matrix")
    matrix = matrix or []
    is_square = matrix and len(matrix) <= _CLASSES_SHOWN and isinstance(matrix[0][0], int)
    shown = set(sorted(rates, key=rates.get, reverse=True)[:_CLASSES_SCORED])
    for number, (name, f1) in enumerate(metrics.get("f1", {}).items()):
        if name in shown:
            line = f"  {brief(name)}: f1 {f1:.4f}, true rate {rates[name]:.4f}"
            line += f", mean probability {metrics['mean_probability'][name]:.4f}"
            lines.append(
                f"{line}, rows predicted as each class {matrix[number]}" if is_square else line
            )
    if len(rates) > len(shown):
        lines.append(f"  and {len(rates) - len(shown):,} rarer classes, which the JSON form lists")
    for feature, groups in metrics.get("by", {}).items():
        for name, group in groups.items():
            lines.append(f"{feature} {brief(name)}, {group['rows']:,} rows: {one_line(group)}")
            if group["learnt_rows"]:
                lines[-1] += f"; {group['learnt_rows']:,} trained on"
    return "\n".join(lines)
