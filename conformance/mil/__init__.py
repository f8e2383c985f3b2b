"""Apple's tests of MIL ops, from the installed coremltools, with the simulator in the place of Core ML."""
