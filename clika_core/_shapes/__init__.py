"""Symbolic dimensions, and the rules that carry them through operators."""
