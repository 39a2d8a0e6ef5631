"""What a task is drawn from: distributions, tables and splits."""
