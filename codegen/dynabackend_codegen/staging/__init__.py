"""The ways in which every target cuts a kernel into stages whose tasks never meet.

Each module here is one mechanism. A target's own rules say when to use it.
"""
