"""Rewrites that keep a model right in fp16."""
