"""LoRA adapters of PEFT: those in a model, those in a folder, and a decoder with them. Nothing imports PEFT."""
