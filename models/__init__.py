"""Attention blocks, classifiers, detectors and their losses, as plain modules."""
