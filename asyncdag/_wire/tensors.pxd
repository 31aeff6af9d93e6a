# This file declares nothing. It has the module compiled, because one value may hold thousands of tensors.
