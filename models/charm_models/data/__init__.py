"""The data pipeline, from files of text, chats or token ids to batches on the mesh.

Start with `corpus.load_corpus`, which runs the stages in order:

1. `files` expands folders and globs.
2. `readers` detects each file's format and yields the types in `documents`. It reads through
   `text_io`, `tables` and `arrays`; `records` and `messages` interpret a record's fields.
3. `tokenizing` encodes the documents, and marks the tokens that count in the loss.
4. `token_file` stores the tokens on disk.

`packing` then fits conversations into sequences without cutting them, and `batches` shuffles the
sequences and sends them to the devices.
"""
