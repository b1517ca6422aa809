"""Planning a sweep, the training loop, ranks and trials."""
