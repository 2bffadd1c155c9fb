"""The layers of `KerasNet`, each a subclass of the one before and each with one job:

parameters, reading (datasets), feeding (batches), components (model, loss, optimizer), storing
(pickles and state files), stepping (the loop), running (many batches at once), spreading (several
processes), sharding (weights cut up among them), predicting.
"""
