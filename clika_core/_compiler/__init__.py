"""Turns a graph into a plan: traces it, places its nodes, and compiles its partitions."""
