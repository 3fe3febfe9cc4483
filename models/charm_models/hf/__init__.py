"""Reads and writes Hugging Face's formats, without PyTorch or ``transformers``.

`hub` finds a model's files. `config_json`, `tensor_files` and `tokenizer_files` translate its
config, its safetensors and its tokenizer, by the tables in ``model/families/``, and `multimodal`
finds the text model among the files of one that also sees images. `export` writes a whole folder,
and `adapter` the files for PEFT. Start with `config_json`.
"""
