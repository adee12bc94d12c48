"""Two-stream fusion of RGB and optical flow (Feichtenhofer, Pinz and Zisserman, 2016)."""
