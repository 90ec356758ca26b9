"""Builds a torch.nn.Module from a NetParameter."""
