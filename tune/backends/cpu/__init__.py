"""The back end for processors, through LLVM."""
