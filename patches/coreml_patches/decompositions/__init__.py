"""Ops written in terms of simpler torch ops."""
