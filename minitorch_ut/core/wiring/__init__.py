"""How a Network follows its forward, and retraces it."""
