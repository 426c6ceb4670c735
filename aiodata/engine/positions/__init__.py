"""Checkpoints by position: the state as of the consumer, without what was only read ahead.

Above each stage that works ahead, a `Marks` stage keeps recent states of its input. A checkpoint
takes the one that matches what has been read, and a resume makes the rest again.
"""
