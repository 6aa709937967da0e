"""The names of a decoder's entry points, and of their inputs. Stored modules have these."""

CALL, STEP, ENCODE = "", "step", "encode"
"""A plain call, a token for each of several instances, and the reading of a source."""

IDS, SOURCE_IDS, SOURCE = "input_ids", "source_ids", "source"
"""The last is the range of a source's tokens."""

STEP_INPUTS = "starts", "places", "source_lengths"
"""After the ids, for each instance: its count of tokens, how many elements of a cache its state
lies beyond the session's, and its count of a source's keys if there is an encoder."""
