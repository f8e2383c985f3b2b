"""Runs a saved package: Core ML on macOS, the simulator anywhere."""
