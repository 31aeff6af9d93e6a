# This file declares nothing. It has the module compiled, because `encode` and `decode` run for each value.
