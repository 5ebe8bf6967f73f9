"""Tools that check a model: its gradients, its values and its speed."""
