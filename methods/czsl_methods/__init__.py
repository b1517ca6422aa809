"""The built-in methods. They use the public API alone, as any plugin does."""
