"""The CUDA executor, its memory, and NCCL."""
