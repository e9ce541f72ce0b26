"""Times other ways to run each region under the `max-autotune` modes, and keeps the quickest."""
