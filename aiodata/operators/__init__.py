"""The simple transforms, written on the public `Operator` contract."""
