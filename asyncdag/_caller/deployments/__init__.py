"""Reaching actors, installing plans on them, and following the attempts that run there."""
