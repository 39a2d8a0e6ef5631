"""`quickstudy report`: one HTML page, with no script and no other file."""
