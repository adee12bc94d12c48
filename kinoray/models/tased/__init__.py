"""TASED-Net, a video saliency model (Min and Corso, 2019)."""
