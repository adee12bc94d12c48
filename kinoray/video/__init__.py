"""Video decoding, JPEG encoding and optical flow."""
