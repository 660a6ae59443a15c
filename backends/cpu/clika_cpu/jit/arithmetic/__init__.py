"""The families of instructions that multiply matrices. Each knows its register tiles and the layout of its operands."""
