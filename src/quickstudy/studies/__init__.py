"""`study`: from a simulator to a proven and exported controller, in one call."""
