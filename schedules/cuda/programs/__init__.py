"""The scheduler of programs for GPUs."""
