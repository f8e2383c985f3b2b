"""Takes every causal language model in transformers, shrunk, through both kinds of package and the gate."""
