"""Checks and timings on a GPU. docs/measurements/performance.md says what each part does."""
