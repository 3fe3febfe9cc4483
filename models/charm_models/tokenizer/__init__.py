"""Text to tokens and back, and chat templates.

Start with `tokenizer`. `settings` reads the files beside ``tokenizer.json``, `template` renders a
conversation with the model's Jinja template, and `turns` finds the assistant's turns in the result,
so that fine-tuning can compute the loss on those alone.
"""
