"""The back end for NVIDIA's GPUs, through CUDA C and NVRTC."""
