"""How GPUs are divided between queues.

Only sizes, allowed GPU types and counted GPU time enter here, never what jobs claim about their work or speed.
"""
