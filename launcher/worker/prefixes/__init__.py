"""The saved prefix cache, in a rank. It is imported only with --prefix-cache-dir.

Rank 0 decides what to save (`saver.py`) and what to restore (`restorer.py`). Every rank then copies
its own shard between its pools and host memory (`transfers.py`), and its threads read and write its
own files (`storage.py`). The rank's loop never waits for a file.
"""
