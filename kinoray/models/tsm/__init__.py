"""TSM, the Temporal Shift Module classifier (Lin, Gan and Han, 2019)."""
