"""What serves a finalized graph: ModelGraph, the executor and its plans."""
