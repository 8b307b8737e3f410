from bimpala.policies.stable_baselines import sizes as sizes
