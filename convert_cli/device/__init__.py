"""What a saved package would ask of a device, as far as its program shows."""
