"""The last stage: gives each group its layouts and maps, and then works on the kernels."""
