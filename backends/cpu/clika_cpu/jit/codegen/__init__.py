"""A small typed layer over LLVM, and what every kernel generator shares."""
