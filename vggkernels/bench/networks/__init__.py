"""Checks and times whole networks."""
