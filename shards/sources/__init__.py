"""Readers for the layouts that labelled photos come in. `layouts.LAYOUTS` lists them."""
