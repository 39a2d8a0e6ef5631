"""Skills that are learned without reward (`skills`), and a `manager` that picks among them."""
