"""Saved state: its format, its files, and carrying it to other ranks."""
