"""The whole distribution of one column given others, for effect models and learned SCMs alike."""
