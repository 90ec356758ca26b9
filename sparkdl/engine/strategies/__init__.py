"""How trainers exchange what they learn: interchangeable strategies, on torch.distributed."""
