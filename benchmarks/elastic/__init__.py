"""The final loss when a host is killed and another joins: ``python -m benchmarks.elastic``."""
