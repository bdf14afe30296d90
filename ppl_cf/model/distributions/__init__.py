"""What we need of a distribution beyond `sample` and `log_prob`: its values as a function of noise, and back."""
