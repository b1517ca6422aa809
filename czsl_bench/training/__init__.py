"""The training of one seed."""
