"""Stores weights in fewer bits, in the formats of Core ML's `constexpr_` ops."""
