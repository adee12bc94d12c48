#!/usr/bin/env python
"""Ray Train job that trains a TASED-Net saliency model.

Submit it to a running cluster, such as the one from `kinoray cluster up`:

    ray job submit training/saliency.py
    ray job submit -- training/saliency.py --data data/shards --preset dhf1k

On a remote cluster, add `--working-dir .` after `submit`, and use paths that every node can reach.

The script takes the options of `kinoray train saliency`; `--help` lists them.
"""

import sys

from kinoray.cli.main import main

if __name__ == "__main__":
    main(["train", "saliency", *sys.argv[1:]])
