"""Every Core ATen op, converted, saved, simulated and compared with PyTorch."""
