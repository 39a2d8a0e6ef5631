"""Task families, presets and comparisons, as a user asks for them."""
