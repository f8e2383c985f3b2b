"""Rewrites of the decomposed FX graph."""
