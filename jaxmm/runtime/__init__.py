"""The sole owner of device state: weights, KV pool, adapter banks and the compiled programs."""
