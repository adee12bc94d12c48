#!/usr/bin/env python
"""Ray Train job that trains a Temporal Shift Module (TSM) video classifier.

Submit it to a running cluster, such as the one from `kinoray cluster up`:

    ray job submit training/tsm.py
    ray job submit -- training/tsm.py --data data/shards --preset ucf101

On a remote cluster, add `--working-dir .` after `submit`, and use paths that every node can reach.

The script takes the options of `kinoray train tsm`; `--help` lists them.
"""

import sys

from kinoray.cli.main import main

if __name__ == "__main__":
    main(["train", "tsm", *sys.argv[1:]])
