# This file declares nothing. It has the module compiled, because `make_array` is called for each array.
