"""Detectors, their loss and their decoding."""
