"""Bounds on what a model may ask for, each far above any real model."""

MAX_RANK = 32
MAX_NESTING = 64  # of subgraphs, and of calls between local functions
MAX_NODES = 2_000_000  # after inlining
MAX_TENSOR_BYTES = 1 << 40
MAX_FOLDED_BYTES = 1 << 26  # by which a folded constant may outgrow its inputs
