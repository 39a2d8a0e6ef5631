"""The methods: one file each, in a folder per family."""
