"""One reader for each file format. Each yields the wanted columns, a block of rows at a time."""
