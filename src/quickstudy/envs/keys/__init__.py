"""How a key such as `motor.mass` reaches the physics of a simulator."""
