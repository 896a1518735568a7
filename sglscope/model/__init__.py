"""Plain data: the catalog of metrics, samples, targets, findings and events."""
