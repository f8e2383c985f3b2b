"""A name becomes the model's structure, and weights that are read only when asked for."""
