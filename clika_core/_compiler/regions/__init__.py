"""Makes a region of an If, Loop or Scan: traces its bodies with the outer shapes, and checks that theirs stay fixed.

Whatever does not fit raises `Undecided`, an invalid node too: its kernel reports that if a run reaches it.
"""
