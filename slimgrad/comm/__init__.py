"""Collectives, and agreement between ranks."""
