"""The user's own controller: loading (`baseline`), `vetting` and `tuning`."""
