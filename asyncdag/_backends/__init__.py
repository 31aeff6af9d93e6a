"""What starts, finds and kills actors: Ray, or threads of this process."""
