"""All that sglscope knows about SGLang and its routers: wire formats, logs, metrics, routes and flags."""
