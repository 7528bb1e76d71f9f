"""Plain maths on tensors: the operators, and every solver."""
