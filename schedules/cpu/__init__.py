"""The parts from which templates/ makes kernels for processors with vector registers."""
