"""The `.mlpackage`: written from templates and streamed weights, read back, and linted."""
