"""What the partitioner tells the steps after it, as keys in a node's `meta`."""

# Asks for sums in one fixed order.
ORDERED = "braze_ordered"

# Marks a saved tensor which other code may still hold.
EXPOSED = "braze_exposed"
# Asks for the library's product, and says why.
CALLED = "braze_called"
# Marks a result that the backward graph needs and eager's does not, so that its caller is free to change it.
UNSAVED_IN_EAGER = "braze_unsaved_in_eager"
# Marks attention's scores, and the work on them.
SCORES = "braze_scores"
