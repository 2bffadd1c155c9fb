"""The optimizers whose state can be cut up like the weights, as ZeRO and FSDP1 need."""

from torch import optim

#: Optimizers whose state is a few counters, and otherwise tensors of the same shape as the weight.
ELEMENTWISE_OPTIMIZERS = {
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
}
#: The keys of those counters, which are the same for all weights of a parameter group.
COUNTERS = {"step", "mu_product"}
