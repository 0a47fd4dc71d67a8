"""Combining weights block by block, in memory that grows with neither k nor the model."""
