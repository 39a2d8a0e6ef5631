"""Plant models that come as FMUs, run through FMPy."""
