"""How values get into files and out of them, without running code from a file."""
