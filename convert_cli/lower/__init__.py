"""One section becomes a MIL template, through coremltools with the patches applied."""
