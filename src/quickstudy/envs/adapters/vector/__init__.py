"""Simulators that step many lanes in one call: Gymnasium's `VectorEnv`, and EnvPool."""
