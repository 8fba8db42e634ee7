"""Checks, times and models layers and networks.

layers.py says what can be measured, records.py what comes of it, and command.py what the commands have in common.
"""
