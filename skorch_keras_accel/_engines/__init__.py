"""How a step is computed: eagerly, by the model's own method, from a recording, or in a stack."""
