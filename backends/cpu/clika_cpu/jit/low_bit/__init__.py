"""Products with weights of 2, 4 or 8 bits and a scale for each block, which stay that small in memory."""
