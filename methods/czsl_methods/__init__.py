"""The built-in methods. Like any plugin, they use only the public API."""
