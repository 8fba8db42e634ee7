"""Checks single layers, and races them against the vendor's library."""
