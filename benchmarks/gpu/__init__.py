"""Checks and timings on a GPU. docs/performance.md says what each part does."""
