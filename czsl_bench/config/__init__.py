"""Settings, the cards of methods and datasets, and the order in which they override each other."""
