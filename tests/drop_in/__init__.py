"""Programs that are right without the import stay right with it. One file for each kind of harm."""
