"""Turns the nodes of a partition into fused kernels of the loop IR, and plans their memory."""
