"""Writes the checkpoint beside this file with real TensorFlow (2.22.1): python make.py

It is laid out as OpenAI's, and saved in mid-training, with Adam's slots, as a fine-tuning run is.
`expected.npz` holds the variables as TensorFlow reads them back.
"""

import json
import os
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

HPARAMS = {"n_vocab": 24, "n_ctx": 8, "n_embd": 8, "n_head": 2, "n_layer": 2}

os.chdir(Path(__file__).parent)
tf.disable_eager_execution()
random = np.random.default_rng(0)
width = HPARAMS["n_embd"]
shapes = {"wte": [HPARAMS["n_vocab"], width], "wpe": [HPARAMS["n_ctx"], width]}
shapes |= {"ln_f/g": [width], "ln_f/b": [width]}
for block in range(HPARAMS["n_layer"]):
    shapes |= {f"h{block}/ln_{norm}/{leaf}": [width] for norm in (1, 2) for leaf in "gb"}
    layers = {"attn/c_attn": (1, 3), "attn/c_proj": (1, 1), "mlp/c_fc": (1, 4), "mlp/c_proj": (4, 1)}
    for layer, (inputs, outputs) in layers.items():
        shapes[f"h{block}/{layer}/w"] = [1, inputs * width, outputs * width]
        shapes[f"h{block}/{layer}/b"] = [outputs * width]

variables = [
    tf.Variable(random.normal(0, 0.5, shape).astype(np.float32), name=f"model/{name}")
    for name, shape in shapes.items()
]
step = tf.train.AdamOptimizer().minimize(tf.reduce_sum(variables[2]), tf.train.create_global_step())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(step)
    tf.train.Saver(save_relative_paths=True).save(session, "./model.ckpt", write_meta_graph=False)

Path("hparams.json").write_text(json.dumps(HPARAMS, indent=2) + "\n")
np.savez("expected.npz", **{name: tf.train.load_variable(".", f"model/{name}") for name in shapes})
