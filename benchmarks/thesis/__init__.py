"""The experiments of Cogneaux (2024), beside the baselines that the thesis leaves out."""
