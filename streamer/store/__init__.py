"""The store: write-once blobs, in a folder or on S3, that replicas share.

From the bottom up: `blobs` and `s3` hold bytes, `manifest` is the form of a commit, `tables` reads
what commits have made live, `store` opens it all, and `commits` writes to it. `state` is what
the daemon puts into a commit, and `upkeep` runs `compaction` and `expiry` beside it.
"""
