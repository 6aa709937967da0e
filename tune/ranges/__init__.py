"""From a graph with formulas to the fixed graphs that are tuned for it, and when each serves."""
