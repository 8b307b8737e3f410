"""Networks and weights that other people wrote. Whatever bimpala has to find out about one, it finds out here.

The contract: a policy maps a batch of observations to one logit for each action, `[B, actions]`, or to those and
values, `[B]` or `[B, 1]`. Probabilities or a `Categorical` may stand for the logits. It is asked in eval mode, and its
answer for an observation depends on nothing else: not on chance, on earlier calls or on the rest of the batch.

- `contract` checks that, and reads the outputs.
- `tracing` finds the layers that run, and the heads among them.
- `places` finds the pixels that it reads, and where its maps lie among them.
- `state_dicts` finds a network's weights in a file, and `layouts` and `stable_baselines` know whose they are.
"""
