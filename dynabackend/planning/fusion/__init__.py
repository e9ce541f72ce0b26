"""Groups the tensors of a typed graph into regions, each of which becomes a kernel."""
