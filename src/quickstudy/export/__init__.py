"""A controller as an ONNX file.

An actor's `act` is traced, and its primitives are translated. So the maths is written once, and a
user's own algorithm exports too.
"""
