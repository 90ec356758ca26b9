"""NetParameter to torch.nn.Module."""
