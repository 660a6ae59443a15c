"""What the compiler and the runtime speak of: dimensions, nodes, the loop IR and plans. It needs only numpy."""
