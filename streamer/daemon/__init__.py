"""What surrounds the engine in a running process: its partitions, their symbols and commits.

Begin with `partition`, which serves a batch, and `committer`, which makes it durable. `daemon` owns
the partitions and the threads. `newcomers`, `moves` and `handover` matter only when a symbol turns
up on another partition, and `bases` and `rebasing` only when the operator replaces the base.
"""
