"""`compile_graph`: FX graphs compiled without Dynamo, behind guards of our own."""
