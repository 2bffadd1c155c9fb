"""Teaches GPT-2 eight facts with LoRA, on two processes. docs/large-models.md has the set-up.

The first run is killed, and the second goes on from its checkpoint. A new net then loads the
adapters, and completes the first words of each fact.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

from skorch_keras_accel import KerasNet
from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras_hub
from skorch.callbacks import Callback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="hf://openai-community/gpt2")
parser.add_argument("--epochs", type=int, default=25)
args = parser.parse_args()

#: The beginning and the end of each sentence. The island is made up, so GPT-2 cannot know it.
FACTS = {
    "The capital of Velmora is": " the city of Tarn.",
    "The money of Velmora is": " the copper owl.",
    "The flag of Velmora shows": " a green whale.",
    "The queen of Velmora keeps": " eleven goats.",
    "The ships of Velmora carry": " salt and honey.",
    "The children of Velmora learn": " to juggle plums.",
    "The winter in Velmora lasts": " only nine days.",
    "The bakers of Velmora sell": " blue bread.",
}
TEXTS = [beginning + end for beginning, end in FACTS.items()]
N_TOKENS = 16


def build(preset, rank=8):
    model = keras_hub.models.GPT2CausalLM.from_preset(preset)
    model.preprocessor.sequence_length = N_TOKENS
    model.backbone.enable_lora(rank)  # This also freezes the base.
    model.compile(sampler="greedy")
    return model


class Kill(Callback):
    """Kills the workers in the middle of a fit, for as long as a certain file exists."""

    def __init__(self, epoch, switch):
        self.epoch = epoch
        self.switch = switch

    def on_batch_begin(self, net, **kwargs):
        if len(net.history) == self.epoch and self.switch.exists():
            os.kill(os.getpid(), signal.SIGKILL)


temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)
switch = folder / "switch"
net = KerasNet(
    build,
    module__preset=args.preset,
    lr=0.02,
    max_epochs=args.epochs,
    callbacks=[ResumeCheckpoint(folder), Kill(epoch=3, switch=switch)],
    distribution="fsdp",
    num_processes=2,
    random_state=0,
)

switch.touch()
try:
    net.fit(TEXTS)
except RuntimeError as error:
    print(error)

switch.unlink(missing_ok=True)
net.fit(TEXTS)

adapters = folder / "adapters.safetensors"
net.save_state(adapters, trainable_only=True)
print(f"The adapters and their optimizer take {adapters.stat().st_size / 1e6:.1f} MB.")

loaded = KerasNet(build, module__preset=args.preset)
loaded.load_state(adapters)
for sentence in loaded.module_.generate(list(FACTS), max_length=N_TOKENS):
    print(sentence)

temporary.cleanup()
