"""Tells what an upgrade of SGLang would break: launches, callers, source code and dashboards."""
