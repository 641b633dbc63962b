"""Checks and timings on a GPU. docs/reference/gpus.md says what each part does."""
