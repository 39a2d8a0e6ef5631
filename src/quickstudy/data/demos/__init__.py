"""Demonstrations: from the files that people have to one episode type, and back."""
