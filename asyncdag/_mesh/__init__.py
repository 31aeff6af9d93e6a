"""Meshes: several actors that run each call together, as the ranks of one model."""
