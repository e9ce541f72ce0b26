"""Replays programs as CUDA graphs, which torch's `cudagraph_trees` captures and keeps.

Results are copied out of the graphs' memory. Only the tensors that a forward pass saves stay there,
for its backward pass to read in place.
"""
