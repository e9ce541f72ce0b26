"""Batches of small matrices, each of which is factorised or solved by one vector lane."""
