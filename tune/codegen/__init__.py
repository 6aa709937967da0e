"""From fused functions and their schedules to a shared library."""
