"""The layers of `KerasNet`, each a subclass of the one before and each with one job:

parameters, feeding (data), components (model, loss, optimizer), storing, stepping (the loop).
"""
