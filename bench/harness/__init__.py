"""How cases are checked, timed and reported."""
