"""The launcher: C code inside each GPU module that replays its kernels as one CUDA graph.

TVM's `RewriteCUDAGraph` would not do. It leaves out each kernel that touches an input or an output,
captures in the global mode, cannot stand inside a caller's capture, and keeps TVM's memory pool,
which knows nothing of streams.
"""
