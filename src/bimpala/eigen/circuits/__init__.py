"""The circuit of a decision: an exact account of it, from the pixels through every layer.

A bilinear layer's output is a sum of squares λa², where a is an eigenfilter's activation. Hold one factor a of each
square at its value on this frame, with the pools' choices, the ReLUs' signs and the normalising factors. The network
is then linear in its pixels and biases, and gives the same output. So, in that network and in the output's own units,

    score(v) = v · ∂output/∂v        edge(u → v) = u · ∂v/∂u · ∂output/∂v

where ∂v/∂u passes through no other node. The edges into a node sum to its score, and pixels and biases to the output.
"""
