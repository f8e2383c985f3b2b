"""Repairs to coremltools for programs from torch.export."""
