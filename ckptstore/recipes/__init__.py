"""Members and how to combine them: what a strategy returns."""
