"""A controller as C99. docs/export.md says why no existing generator is used."""
