"""What Demur adds to a backbone: the heads, their calibration and the OOD score."""
