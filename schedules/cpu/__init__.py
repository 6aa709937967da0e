"""Templates for processors with vector registers."""
