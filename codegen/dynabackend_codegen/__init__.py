"""The kernel IR and its CPU and GPU code generators. Internal; it knows nothing of torch."""
