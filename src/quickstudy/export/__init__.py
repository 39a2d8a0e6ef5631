"""An actor as a C or ONNX file. `step` traces it once, and `c` and `model` write that graph out."""
