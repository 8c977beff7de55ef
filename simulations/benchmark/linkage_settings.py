"""The settings of the `linkage` baseline."""

LINKAGE_CUT = 0.8  # a cosine distance between centered vectors
# The default minimum cluster size on a stream with chatter. On other streams it is 1, because
# their events may have only two or three posts.
NOISY_LINKAGE_MIN_SIZE = 10
