"""How a `--vary` key reaches the value that it names. Start at `routes`, then `applying`."""
