"""Programs that the commands measure, beside the usual workloads."""
