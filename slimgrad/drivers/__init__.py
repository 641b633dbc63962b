"""Drivers take a method through a step: one for each kind of method."""
