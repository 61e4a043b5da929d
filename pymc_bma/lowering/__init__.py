"""PyTensor graphs translated to `arrays` expressions."""
