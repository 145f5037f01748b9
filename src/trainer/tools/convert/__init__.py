"""`trainer convert`: the config of axolotl, LLaMA-Factory or TRL as one of ours."""
