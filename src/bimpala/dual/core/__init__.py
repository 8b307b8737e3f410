"""The maths of a layer and of an optimiser step. It knows neither files nor RL."""
