"""Preprocessing: from a directory of videos to a published dataset."""
