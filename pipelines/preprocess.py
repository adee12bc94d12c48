#!/usr/bin/env python
"""Ray job that decodes videos into a dataset of Arrow shards. It takes the options of `kinoray preprocess`.

After `kinoray cluster up`, this reads data/videos and writes data/shards:

    ray job submit pipelines/preprocess.py

On a remote cluster, upload the repository and use paths that every node can reach:

    ray job submit --working-dir . -- pipelines/preprocess.py s3://bucket/videos --out s3://bucket/shards
"""

import sys

from kinoray.cli.main import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
