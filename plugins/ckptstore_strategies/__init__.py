"""The built-in strategies. They use only the public API, as any other plugin does."""
