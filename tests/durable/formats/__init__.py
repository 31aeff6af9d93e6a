"""A kept store of each format, with the program that made it. Neither may change once the format is released."""
