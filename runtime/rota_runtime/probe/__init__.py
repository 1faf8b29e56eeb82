"""Finds a CUDA training script's memory and compute needs by running two optimiser steps without a GPU.

Every tensor is an ordinary CPU tensor, so autograd, DataLoaders and DDP are PyTorch's own. `storage` notes which of
them stand for GPU memory and which have values. `placement` makes them look like CUDA tensors to the script,
`operators` skips the arithmetic, and `autocast`, `kernels` and `workspaces` make CUDA's choices where the CPU's differ.
The allocations are then replayed through `allocator`.
"""
