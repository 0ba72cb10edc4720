"""The folders of transformers and PEFT, and the Hub."""
