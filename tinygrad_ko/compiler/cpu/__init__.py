"""From kernels to LLVM IR and machine code."""
