"""A History read from Prometheus, and the names that our series have there."""

from sglscope.collectors.prometheus.history import PrometheusHistory, open_prometheus

__all__ = ["PrometheusHistory", "open_prometheus"]
