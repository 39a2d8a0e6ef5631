"""A trained actor as it is deployed: guarded, and written out as C or ONNX.

Start at `step`, which traces the actor inside its `guard` into a `graph`, by `translation` and
`primitives`. `wiring` has the file's ports. `c` and `model` write that graph out, and `distilling`
first shrinks a controller that does not fit.
"""
