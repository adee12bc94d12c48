"""Plots and image overlays."""
