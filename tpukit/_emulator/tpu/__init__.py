"""The Cloud TPU API: v2, v2alpha1, and the part of v1 that TensorFlow reads."""
