"""From a lowered plan to a compiled CUDA kernel. Everything but the compiler is pure."""
