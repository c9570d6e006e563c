"""Downloads remote weights range by range, in order of use, while the ranks read them.

`RangeDownloader` writes the ranges into staging files, and a `RangeTracker` tells the ranks which
have arrived. A model on a local disk imports none of this.
"""
