"""Runs a saved bundle on Apple's runtime."""
