# The functions that `packer` returns are called for each result.
