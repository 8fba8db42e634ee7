"""The operations. Each has one file, with its launch, its `torch.library` operator and its gradient rule."""
