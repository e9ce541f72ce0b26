"""Training: what the backward pass saves or recomputes, and second derivatives."""
