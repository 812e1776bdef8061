"""`--token-route`: a Chat request becomes token ids, and the sampled ids become its reply. No I/O.

This package imports transformers, so only a server with that flag imports it.
"""
