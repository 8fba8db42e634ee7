"""The performance model's predictions, and the fitting of its constants to a card."""
