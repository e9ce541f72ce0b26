"""The cost model: what a target can do in a second, and what a kernel asks of it."""
