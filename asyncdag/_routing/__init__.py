"""Which replica gets an attempt, and how many there should be. No I/O, and no clock but the one that is passed in."""
