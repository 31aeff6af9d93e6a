# This file declares nothing. It has the module compiled, because its functions run for each keyed call.
