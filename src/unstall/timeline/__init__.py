"""The typed, immutable model that every source builds and all analysis reads.

`codes` and `facts` use only the standard library, so the code that runs inside a job shares them.
"""
