"""Trains a Keras model on results, with numbers that no compiler can round in another way."""

import jax
import jax.numpy as jnp
import keras
from witness import launching

with launching("data"):
    x, y = jax.jit(lambda x: (x % 3, x[:, :1] % 2))(jnp.arange(16.0).reshape(8, 2) // 3)

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(0.125), "mse")
with launching("training"):
    history = model.fit(x, y, batch_size=4, epochs=1, shuffle=False, verbose=0)
print(history.history, keras.ops.is_tensor(x))
print("predicted", model.predict(x, verbose=0).tolist())
