"""Estimates as single numbers, for MLflow."""

from lobule.evaluation.estimates import Estimate


def flat_metrics(metrics: dict[str, Estimate]) -> dict[str, float | None]:
    """`dice/duct` with `dice_low/duct` and `dice_high/duct`."""
    flat = {}
    for name, metric in metrics.items():
        base, slash, label = name.partition("/")
        for suffix, value in (("", metric.value), ("_low", metric.low), ("_high", metric.high)):
            flat[base + suffix + slash + label] = value
    return flat
