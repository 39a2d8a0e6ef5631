"""A controller as an ONNX file, or as C.

An actor's `act` is traced, and its primitives are translated into a graph, from which both are
written. So the maths is written once, and a user's own algorithm exports too.
"""
