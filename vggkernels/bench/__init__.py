"""Peers, records, layer lists, and the calibration with its probes."""
