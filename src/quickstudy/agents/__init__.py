"""What training gives: an agent, and its controller."""
