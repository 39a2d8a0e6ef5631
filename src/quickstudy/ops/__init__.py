"""Pure maths: returns, baselines, trust regions."""
