"""Skills, and a manager that picks among them."""
