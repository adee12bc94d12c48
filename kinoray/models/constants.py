"""Normalization statistics of pixel values in 0..1. Config modules use them, so this module imports no torch."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# The values that TSM's authors use for optical flow.
FLOW_MEAN = (0.5,)
FLOW_STD = (0.226,)
