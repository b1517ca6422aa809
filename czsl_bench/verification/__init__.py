"""`czsl-bench verify`: checks that a pack or a run holds what it claims."""
