"""The implementation of `kinoray predict`: class scores, timelines, Grad-CAM and saliency maps for new videos."""
