"""Lowers a plan to a Core AI program, and writes its bundle."""
