"""The implementation of `kinoray evaluate` and `kinoray score`."""
