"""Probes, the PyTorch reference, metrics and the gate."""
