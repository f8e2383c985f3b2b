"""Long sweeps that hold the product against other projects' test cases and write the docs' tables."""
