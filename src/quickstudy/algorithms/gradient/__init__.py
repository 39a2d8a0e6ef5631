"""Methods that adapt by policy-gradient steps: MAML, Meta-SGD and Reptile."""
