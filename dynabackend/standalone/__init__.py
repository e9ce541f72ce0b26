"""Implements `compile_graph`, which compiles FX graphs without Dynamo, behind our own guards."""
