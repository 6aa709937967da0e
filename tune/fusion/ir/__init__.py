"""What the passes work on: the graph of Relax calls, the list of kernels, and readers of both."""
