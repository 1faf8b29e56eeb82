"""Uneven batches that make uneven workers finish together, after LB-BSP (Chen et al., SoCC 2020).

Each process times its own compute (`meter`) and forecasts its next step (`speed` on a CPU, `saturation` on a GPU).
The forecasts are exchanged, and every process derives the same batch sizes from them (`balancer`).
"""
