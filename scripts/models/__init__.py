"""Models for the benchmarks. Each function gives a network and its example inputs."""
