"""One step of the model, fixed-length or stateful, as a graph cut into sections."""
