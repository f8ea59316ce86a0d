"""Labelled photos in, augmented batches out."""
