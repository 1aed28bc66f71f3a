"""The LM head fused with its softmax: from hidden states to a loss or to log-probabilities, without the logits."""
