"""Traces each distinct call of an inference graph once, however many layers or steps repeat it.

AOTAutograd takes milliseconds for each op. So it is given two small graphs in place of the large
one: a sample of each distinct call, and an outline in which one opaque op stands for each stretch
of pure calls. Each update that could be seen, and each view that leaves a stretch, stays in the
outline, so that AOTAutograd still finds every update and every alias. Then copies of the samples'
ATen nodes take the place of the opaque ops.
"""
