"""Classification and saliency: targets, losses, metrics and validation."""
