"""What the rules in configs.py cannot tell from a field's name. Each entry also applies where its type is a part."""

OVERRIDES = {
    "gemma4_text": {"global_head_dim": 32},
}
