"""The parts from which templates/ makes kernels for NVIDIA GPUs, as the program of one thread."""
