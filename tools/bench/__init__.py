"""`braze bench`: times `torch.compile` backends side by side on one GPU."""
