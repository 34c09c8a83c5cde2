"""The test rig. Only `programs` needs pytest, so benchmarks and the chaos run can use the rest."""
